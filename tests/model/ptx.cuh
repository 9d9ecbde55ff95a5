// The instructions that the model needs and the kernels do not.
#pragma once

#include "cuda/ptx/thread.cuh"

DEVICE uint32_t shared_bytes() {
    uint32_t bytes;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
    return bytes;
}

DEVICE bool phase_has_ended(uint32_t barrier, uint32_t parity) {
    int ended;
    asm volatile("{\n.reg .pred p;\nmbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\n"
                 "selp.b32 %0, 1, 0, p;\n}"
                 : "=r"(ended)
                 : "r"(barrier), "r"(parity)
                 : "memory");
    return ended;
}
