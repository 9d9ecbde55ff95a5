/* The open device's two limits: nominal on a GPU, and measured on the CPU. */
#ifndef CLI_ROOFLINE_H
#define CLI_ROOFLINE_H

typedef struct {
    double flops, bytes; /* per second; NaN if unknown */
    const char *source;
} Roofline;

const Roofline *device_roofline(void);

#endif
