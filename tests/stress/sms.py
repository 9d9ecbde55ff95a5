"""Ways to leave a call only a few of the GPU's SMs. Each checks that it did."""

import ctypes
import gc
from contextlib import contextmanager

import torch
from calls import PATIENCE, wait_until
from cuda.bindings import driver, nvrtc
from torch.cuda.green_contexts import GreenContext

FEW = 8  # the largest cluster, and Hopper's least green context

# A block takes all the shared memory of its SM, so that no other can start there. It gives up by
# itself in the end, in case the host is stuck in a call that waits for the whole device.
SOURCE = """
__device__ unsigned long long now() {
    unsigned long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

extern "C" __global__ void CLUSTER stay(volatile int *wanted, volatile int *places) {
    int sm;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
    if (!wanted[sm]) {
        places[blockIdx.x] = sm;
        return;
    }
    places[blockIdx.x] = sm; // only now, since the host then changes `wanted`
    __threadfence_system();
    for (unsigned long long end = now() + SECONDS * 1000000000ull; wanted[sm] && now() < end;)
        __nanosleep(100000);
    places[blockIdx.x] = -1;
}
"""


def checked(result):
    error, *values = result
    if int(error):
        raise RuntimeError(f"CUDA gave {error!r}")
    return values[0] if values else None


def compiled(capability, clustered):
    options = [f"-arch=sm_{capability}", f"-DSECONDS={2 * PATIENCE}"]
    options.append(f"-DCLUSTER=__cluster_dims__({FEW})" if clustered else "-DCLUSTER=")
    program = checked(nvrtc.nvrtcCreateProgram(SOURCE.encode(), b"stay.cu", 0, [], []))
    checked(nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options]))
    code = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
    checked(nvrtc.nvrtcGetCUBIN(program, code))
    return bytes(code)


class Occupier:
    """Launches blocks that say where they are, and stay for as long as their SM is `wanted`."""

    def __init__(self, clustered=False):
        gpu = torch.cuda.get_device_properties()
        self.sms = gpu.multi_processor_count
        self.bytes = gpu.shared_memory_per_multiprocessor - 1024  # which CUDA adds to each block
        self.wanted = torch.zeros(1024, dtype=torch.int32, pin_memory=True)
        self.places = torch.zeros(self.sms, dtype=torch.int32, pin_memory=True)
        code = compiled(10 * gpu.major + gpu.minor, clustered and gpu.major >= 9)
        library = checked(driver.cuLibraryLoadData(code, [], [], 0, [], [], 0))
        self.kernel = checked(driver.cuLibraryGetKernel(library, b"stay"))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        device = checked(driver.cuDeviceGet(torch.cuda.current_device()))
        checked(driver.cuKernelSetAttribute(limit, self.bytes, self.kernel, device))

    def launch(self, blocks):
        self.places.fill_(-1)
        stream = torch.cuda.current_stream().cuda_stream
        pointers = (self.wanted.data_ptr(), self.places.data_ptr()), (ctypes.c_void_p,) * 2
        grid = blocks, 1, 1, 1, 1, 1
        checked(driver.cuLaunchKernel(self.kernel, *grid, self.bytes, stream, pointers, 0))

    def found(self):
        return set(self.places.tolist()) - {-1}

    def visit(self, blocks):
        """The SMs that so many blocks get on the current stream."""
        self.launch(blocks)
        wait_until(torch.cuda.current_stream().query, "blocks that do nothing did not end")
        return self.found()


class Crowd:
    """Holds every SM but those that one cluster got. Scattered ones would fit no cluster."""

    def __init__(self):
        self.spared, self.occupier = Occupier(clustered=True).visit(FEW), Occupier()
        self.stream = torch.cuda.Stream()

    @contextmanager
    def __call__(self):
        own, held = self.occupier, self.occupier.sms - len(self.spared)
        gc.disable()  # to free a plan waits for the whole device
        try:
            own.wanted.fill_(1)
            with torch.cuda.stream(self.stream):
                own.launch(own.sms)
            wait_until(lambda: len(own.found()) == own.sms, "the crowd did not get every SM")
            own.wanted[list(self.spared)] = 0
            wait_until(lambda: len(own.found()) == held, "the crowd did not leave the spared SMs")
            yield
            if len(own.found()) != held:
                raise TimeoutError("the calls ended only after the crowd had given up")
        finally:
            own.wanted.zero_()
            gc.enable()
            wait_until(self.stream.query, "the crowd did not leave")


class Green:
    """A green context, which PyTorch's users enter by a stream of its own or make current."""

    def __init__(self):
        self.occupier = Occupier()
        self.context = GreenContext.create(num_sms=FEW, device_id=torch.cuda.current_device())
        self.stream = self.context.Stream()
        if self.count() <= FEW:
            raise RuntimeError("the count of SMs cannot tell a green context from the whole GPU")

    def count(self):
        return len(self.occupier.visit(self.occupier.sms))

    def confirm(self):
        self.sms = self.count()
        if not 0 < self.sms <= FEW:
            raise RuntimeError(f"the green context has {self.sms} SMs; expected {FEW}")

    @contextmanager
    def by_stream(self):
        with torch.cuda.stream(self.stream):
            yield
            self.confirm()

    @contextmanager
    def as_current(self):
        self.context.set_context()
        try:
            yield
            self.confirm()
        finally:
            self.context.pop_context()
