// What both models keep for a thread block: its fault, its refusals, and waits that cannot hang.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/shared.cuh"
#include "decode.h"
#include "model.h"

namespace model {

// What a thread has done, and not yet ordered.
enum Debt : uint8_t { SYNCED = 1, WORKED = 2, LOADING = 4, READ_STAGE = 8 };

struct Block {
    model_report *report;
    int fault;
    volatile uint32_t progress;
    uint8_t debts[320];
};

static_assert(sizeof(Block) <= MODEL_BLOCK_BYTES);

DEVICE uint32_t shared_bytes() {
    uint32_t bytes;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
    return bytes;
}

// The model's shared memory is the block's last.
template <class T>
DEVICE T &from_the_end(uint32_t bytes) {
    return *(T *)__cvta_shared_to_generic(shared_base() + shared_bytes() - bytes);
}

DEVICE Block &block() {
    return from_the_end<Block>(MODEL_BLOCK_BYTES);
}

DEVICE uint8_t &debts() {
    return block().debts[threadIdx.x];
}

DEVICE bool planted(model_fault fault) {
    return block().fault == fault;
}

__device__ __noinline__ void refuse(model_refusal why) {
    model_report report = {{(uint16_t)why, (uint16_t)threadIdx.x, blockIdx.x}};
    *(volatile uint64_t *)&block().report->bits = report.bits;
    __threadfence_system();
    __trap();
}

DEVICE void require(bool rule, model_refusal otherwise) {
    if (!rule)
        refuse(otherwise);
}

// It counts polls in which the block got nowhere, since a clock would also count other processes.
template <class Condition>
DEVICE void await(Condition holds, model_refusal otherwise, int patience = 1) {
    constexpr int POLLS = 1 << 19;
    uint32_t seen = block().progress;
    for (int polls = 0; !holds(); polls++) {
        __nanosleep(256);
        if (seen != block().progress)
            seen = block().progress, polls = 0;
        require(polls < patience * POLLS, otherwise);
    }
}

DEVICE void wait(uint32_t barrier, uint32_t parity) {
    await([&] { return barrier_has_ended(barrier, parity); }, STALLED);
    debts() |= SYNCED;
}

// A block barrier must follow.
template <int THREADS>
DEVICE void begin_block(const model_params &p) {
    static_assert(THREADS <= sizeof(Block::debts));
    debts() = 0;
    if (threadIdx.x == 0) {
        block().report = p.report;
        block().fault = p.fault;
        block().progress = 0;
    }
}

} // namespace model

// The kernel's source follows, and defines each kernel as model::run() of its class.
#define barrier_wait model::wait
#undef TLF_KERNEL
#define TLF_KERNEL(name, Params, ...)                                                              \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__::THREADS + model::EXTRA_THREADS)      \
        name(const __grid_constant__ model_params p) {                                             \
        model::run<__VA_ARGS__>(p);                                                                \
    }
