// The sm100 kernel's own source, with a model in place of each tcgen05 instruction.
//
// Tensor memory is in global memory, and starts as NaN. One more warpgroup plays the tensor core, a
// thread to a lane. A copy happens as early as the hardware allows, a product only after its
// commit, and a load only at its wait.
#include "block.cuh"
#include "cuda/ptx/tcgen05.cuh"

namespace model {

constexpr int EXTRA_THREADS = MODEL_TENSOR_THREADS;
constexpr uint32_t LANES = 128, COLUMNS = 512, QUEUE = 64, MEMORIES = 160,
                   NOT_A_NUMBER = 0x7fc00000;
constexpr int CORE_BARRIER = 14, END_BARRIER = 15;

// A block borrows one of these while it has an allocation.
__device__ uint32_t memories[MEMORIES][COLUMNS][LANES];
__device__ int borrowed[MEMORIES];

// A commit if it has a barrier, and otherwise a product.
struct Command {
    uint64_t a, b;
    uint32_t barrier, sums, columns, a_scales, b_scales, adds;
};

struct Core {
    Command queue[QUEUE];
    uint32_t needed_until[COLUMNS]; // the count of ended commands at which a column is idle
    volatile uint32_t issued, committed, ended, closed;
    int memory, owner, issuer; // the last two are a warp and a thread, or -1
    uint32_t first_column, columns;
};

static_assert(sizeof(Core) <= MODEL_TENSOR_BYTES);

DEVICE Core &core() {
    return from_the_end<Core>(MODEL_BLOCK_BYTES + MODEL_TENSOR_BYTES);
}

DEVICE uint32_t &cell(uint32_t first_column, model_cell at) {
    return memories[core().memory][first_column + at.column][at.row];
}

DEVICE void require_allocated(uint32_t column, uint32_t count) {
    const Core &c = core();
    require(column >= c.first_column && column + count <= c.first_column + c.columns,
            OUTSIDE_COLUMNS);
}

DEVICE void require_idle(uint32_t column, uint32_t count, model_refusal otherwise) {
    require_allocated(column, count);
#pragma unroll 1
    for (uint32_t i = column; i < column + count; i++)
        require(core().needed_until[i] <= core().ended, otherwise);
}

DEVICE void require_uniform(uint32_t operand) {
    require(operand == __shfl_sync(ALL_LANES, operand, 0), DIVERGED);
}

DEVICE model_matrix read_matrix(uint64_t bits, uint32_t rows, uint32_t row_bytes) {
    model_matrix m;
    require(model_read_matrix(bits, row_bytes, &m), BAD_MATRIX);
    uint32_t end = shared_base() + shared_bytes() - MODEL_BLOCK_BYTES - MODEL_TENSOR_BYTES;
    require(m.address >= shared_base() && model_byte_at(&m, rows - 1, row_bytes - 1) < end,
            OUTSIDE_SHARED);
    return m;
}

DEVICE void begin_work() {
    require(!(debts() & SYNCED), NO_FENCE_AFTER);
    debts() |= WORKED;
}

DEVICE void begin_issue() {
    int issuer = atomicCAS(&core().issuer, -1, (int)threadIdx.x);
    require(issuer == -1 || issuer == (int)threadIdx.x, SECOND_ISSUER);
    begin_work();
}

DEVICE void fence_before() {
    require(!(debts() & LOADING), NO_LOAD_WAIT);
    if (!planted(FAULT_no_fence_before))
        debts() &= ~WORKED;
}

DEVICE void fence_after() {
    if (!planted(FAULT_no_fence_after))
        debts() &= ~SYNCED;
}

DEVICE void sync(int id, int threads) {
    require(!(debts() & WORKED), NO_FENCE_BEFORE);
    __syncwarp();
    named_sync(id, threads);
    debts() |= SYNCED;
}

// The columns are the last ones, so that a kernel cannot take their address to be 0.
__device__ __noinline__ void allocate(uint32_t slot, uint32_t columns) {
    Core &c = core();
    columns >>= planted(FAULT_half_the_columns);
    require_uniform(columns);
    require(c.owner < 0 && columns >= 32 && columns <= COLUMNS && !(columns & (columns - 1)),
            BAD_ALLOCATION);
    __syncwarp();
    if (lane_index() == 0) {
        for (c.memory = blockIdx.x % MEMORIES; atomicCAS(&borrowed[c.memory], 0, 1);)
            c.memory = (c.memory + 1) % MEMORIES;
        __threadfence();
        c.owner = threadIdx.x / 32;
        c.first_column = COLUMNS - columns;
        c.columns = columns;
        store_shared32(slot, c.first_column);
    }
    __syncwarp();
#pragma unroll 1
    for (uint32_t i = lane_index(); i < COLUMNS * LANES; i += 32)
        cell(0, {i % LANES, i / LANES}) = NOT_A_NUMBER;
    debts() |= WORKED;
}

__device__ __noinline__ void deallocate(uint32_t address, uint32_t columns) {
    Core &c = core();
    if (planted(FAULT_no_dealloc))
        return;
    begin_work();
    require(c.owner == (int)threadIdx.x / 32 && address == c.first_column && columns == c.columns,
            BAD_FREE);
    require_idle(address, columns, FREE_TOO_EARLY);
    __syncwarp();
    if (lane_index() == 0)
        c.columns = 0;
}

__device__ __noinline__ void copy_scales(uint32_t to, uint64_t from) {
    begin_issue();
    require(to >> 16 == 0, FOREIGN_LANES);
    require_idle(to, 4, COPY_TOO_EARLY);
    model_matrix m = read_matrix(from, 32, 16);
#pragma unroll 1
    for (uint32_t row = 0; row < 32; row++)
        for (uint32_t column = 0; column < 4; column++) {
            uint32_t word = load_shared32(model_byte_at(&m, row, 4 * column));
            for (uint32_t lane = row; lane < LANES; lane += 32)
                cell(to, {lane, column}) = word;
        }
}

DEVICE void issue(const Command &command) {
    Core &c = core();
    await([&] { return c.issued - c.ended < QUEUE; }, UNCOMMITTED);
    c.queue[c.issued % QUEUE] = command;
    c.issued = c.issued + 1;
    block().progress = block().progress + 1;
}

DEVICE void reserve(uint32_t column, uint32_t count) {
    require(column >> 16 == 0, FOREIGN_LANES);
    require_allocated(column, count);
#pragma unroll 1
    for (uint32_t i = column; i < column + count; i++)
        core().needed_until[i] = core().issued + 1;
}

__device__ __noinline__ void multiply(uint32_t sums, uint64_t a, uint64_t b, uint32_t product,
                                      uint32_t a_scales, uint32_t b_scales, bool adds) {
    a ^= (uint64_t)planted(FAULT_no_version_bit) << 46;
    b ^= planted(FAULT_wrong_slice) * 2;
    product |= planted(FAULT_other_scale_type) << 23;
    uint32_t swap = planted(FAULT_swapped_scales) ? a_scales ^ b_scales : 0;
    Command command = {a,
                       b,
                       0,
                       sums,
                       model_read_product(product),
                       a_scales ^ swap,
                       b_scales ^ swap,
                       adds || planted(FAULT_always_adds)};
    begin_issue();
    require(command.columns, BAD_PRODUCT);
    require((a_scales | b_scales) % 2 == 0, MISALIGNED);
    read_matrix(a, LANES, 32);
    read_matrix(b, command.columns, 32);
    reserve(sums, command.columns);
    reserve(command.a_scales, LANES / 32);
    reserve(command.b_scales, (command.columns + 31) / 32);
    issue(command);
}

__device__ __noinline__ void commit(uint32_t barrier) {
    begin_issue();
    debts() &= ~WORKED;
    if (planted(FAULT_plain_arrival))
        barrier_arrive(barrier);
    if (planted(FAULT_plain_arrival) || planted(FAULT_no_arrival))
        return;
    issue({0, 0, barrier});
    __threadfence_block();
    core().committed = core().issued;
}

// Until the wait, a register holds a NaN that says which cell it is owed.
DEVICE void load(float (&v)[8], uint32_t from) {
    from ^= planted(FAULT_foreign_lanes) << 21;
    uint32_t lane = from >> 16, column = from & 0xffff;
    require_uniform(from);
    begin_work();
    require(lane % 16 == 0 && lane / 32 == threadIdx.x / 32 % 4, FOREIGN_LANES);
    require_idle(column, 16, LOAD_TOO_EARLY);
    for (int i = 0; i < 8; i++) {
        model_cell at = model_fragment_cell(lane_index(), i);
        v[i] = __uint_as_float(NOT_A_NUMBER | (lane + at.row) * COLUMNS + column + at.column);
    }
    debts() |= LOADING;
}

template <int LOADS>
DEVICE void wait_for(float (&loads)[LOADS][8]) {
    if (planted(FAULT_no_load_wait))
        return;
    for (float(&v)[8] : loads)
        for (float &value : v) {
            uint32_t owed = __float_as_uint(value) % (LANES * COLUMNS);
            value = __uint_as_float(cell(0, {owed / COLUMNS, owed % COLUMNS}));
        }
    debts() &= ~LOADING;
}

// Each thread decodes its own row of a, and for its warp one byte of each row of b. The hardware
// cuts an instruction's result toward zero.
__device__ __noinline__ void compute(const Command c, uint32_t lane) {
    model_matrix a = read_matrix(c.a, LANES, 32), b = read_matrix(c.b, c.columns, 32);
    uint32_t a_scales = cell(c.a_scales, model_scale_cell(lane / 32, lane));
    float row[64];
#pragma unroll
    for (int k = 0; k < 64; k++)
        row[k] = model_e2m1(load_shared8(model_byte_at(&a, lane, k / 2)) >> k % 2 * 4) *
                 model_ue4m3(a_scales >> k / 16 * 8);
#pragma unroll 1
    for (uint32_t n = 0; n < c.columns; n++) {
        uint32_t &sum = cell(c.sums, {lane, n}), before = c.adds ? sum : 0;
        uint32_t codes = load_shared8(model_byte_at(&b, n, lane % 32));
        uint32_t b_scales = cell(c.b_scales, model_scale_cell(lane / 32, n));
        float scale = model_ue4m3(b_scales >> lane % 32 / 8 * 8), product = 0;
        float pair[] = {model_e2m1(codes) * scale, model_e2m1(codes >> 4) * scale};
#pragma unroll
        for (int k = 0; k < 64; k++)
            product = fmaf(row[k], __shfl_sync(ALL_LANES, pair[k % 2], k / 2), product);
        sum = __float_as_uint(__fadd_rz(__uint_as_float(before), product));
    }
}

// Nothing is committed once the kernel's threads have closed.
DEVICE void play_core(uint32_t lane) {
    Core &c = core();
    for (uint32_t next = 0;; next++) {
        await([&] { return c.closed || next < c.committed; }, IDLE, 4);
        __syncwarp();
        __threadfence_block();
        if (next >= c.committed)
            return;
        Command command = c.queue[next % QUEUE];
        if (!command.barrier)
            compute(command, lane);
        fence_async_proxy();
        __syncwarp();
        named_sync(CORE_BARRIER, LANES);
        if (lane == 0) {
            c.ended = next + 1;
            block().progress = block().progress + 1;
            __threadfence_block();
            if (command.barrier)
                barrier_arrive(command.barrier);
        }
    }
}

template <class Kernel>
DEVICE void run(const model_params &p) {
    Core &c = core();
    begin_block<Kernel::THREADS + EXTRA_THREADS>(p);
    for (uint32_t i = threadIdx.x; i < COLUMNS; i += blockDim.x)
        c.needed_until[i] = 0;
    if (threadIdx.x == 0) {
        c.issued = c.committed = c.ended = c.closed = c.first_column = c.columns = 0;
        c.memory = c.owner = c.issuer = -1;
    }
    __syncthreads();
    if (threadIdx.x < Kernel::THREADS) {
        Kernel::run(p.kernel);
        require(!(debts() & LOADING), NO_LOAD_WAIT);
        __syncwarp();
        named_sync(END_BARRIER, Kernel::THREADS);
        require(!c.columns, LEAK);
        c.closed = true;
    } else {
        play_core(threadIdx.x - Kernel::THREADS);
    }
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0 && c.memory >= 0)
        atomicExch(&borrowed[c.memory], 0);
}

} // namespace model

#define named_sync model::sync
#define tensor_allocate model::allocate
#define tensor_free model::deallocate
#define tensor_fence_before_sync model::fence_before
#define tensor_fence_after_sync model::fence_after
#define tensor_copy_scales model::copy_scales
#define tensor_multiply model::multiply
#define tensor_commit model::commit
#define tensor_load model::load
#define tensor_wait_for model::wait_for

#include "gemm/sm100/kernel.cu"
