// Never launched: the driver needs some kernel to say how many clusters fit the device.
extern "C" __global__ void tlf_probe() {}
