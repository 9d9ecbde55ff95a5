/* Fills and compares 4-bit operands. */
#include "cases/fp4_matrix.h"
#include "reference/reference.h"

enum { E8M0_ONE = 127 };

static unsigned finite_e4m3(const Fp4Matrix *x, int64_t number) {
    number = x->unsigned_scales ? number % E4M3_NAN : number;
    return (unsigned)(number % 254 < E4M3_NAN ? number % 254 : number % 254 + 1);
}

/* Of either sign, from the least that fp16 holds to the most that it can take 15 times. */
static double wide_int4_scale(int64_t number) {
    double fraction = 1 + (double)(number * 619 % 1024) / 1024;
    return ldexp(number % 2 ? -fraction : fraction, (int)(number / 2 % 35) - 24);
}

/* The bits of entry i of a palette of scales. */
static uint32_t drawn_scale(const Fp4Matrix *x, Fp4Data data, int i, Rng *rng) {
    double share = (double)i / PALETTE_SIZE;
    if (data == FP4_ANY_BYTE)
        return x->is.format == TLF_FORMAT_INT4 ? (uint32_t)rng_next(rng) : i & 0xFFu;
    if (x->is.format == TLF_FORMAT_INT4)
        return encode((int)x->is.scale_dtype, data == FP4_WIDE    ? wide_int4_scale(i)
                                              : data == FP4_MODEL ? exp2(3 * share - 6)
                                                                  : share / 8);
    if (x->is.format == TLF_FORMAT_MXFP4)
        return E8M0_ONE - (data == FP4_MODEL ? 3 : 1) - i % 4;
    return data == FP4_WIDE    ? finite_e4m3(x, i)
           : data == FP4_MODEL ? 0x08u + i % 32
                               : e4m3_encode(share);
}

/* Each row gets a largest scale of its own, and others both near it and far below. Some blocks hold
 * zeros under a larger scale, which must not count as the row's largest. */
static void spread_mxfp4_scales(const Fp4Matrix *x, Rng *rng) {
    for (int64_t number = 0; number < max64(x->count, 1) * x->rows; number++) {
        uint8_t *codes = AT(&x->codes->host, number / x->rows, number % x->rows);
        uint8_t *scales = AT(&x->scales->host, number / x->rows, number % x->rows);
        int64_t top = E8M0_ONE + rng_int(rng, -20, 20);
        for (int64_t block = 0; block < fp4_blocks(x); block++) {
            bool blank = rng_chance(rng, 0.05);
            int64_t reach = (int64_t)RNG_PICK(rng, 3, 16, 30, 30, (double)top);
            scales[block] =
                (uint8_t)(blank ? rng_int(rng, top, 254) : top - rng_int(rng, 0, reach));
            for (int i = 0; blank && i < 16; i++)
                codes[16 * block + i] &= 0x88;
        }
    }
}

/* The high nibbles of zeros must not be read, so they hold anything. */
static void fill_random(Job *job, const Fp4Matrix *x, Fp4Data data) {
    Palette codes, scales;
    for (int i = 0; i < PALETTE_SIZE; i++) {
        codes.bits[i] = i & (data == FP4_GPUMODE ? 0xBB : 0xFF);
        scales.bits[i] = drawn_scale(x, data, i, &job->rng);
    }
    view_fill(x->codes->host, &codes, &job->rng);
    view_fill(x->scales->host, &scales, &job->rng);
    if (x->zeros)
        view_fill(x->zeros->host, &codes, &job->rng);
    if (x->is.format == TLF_FORMAT_MXFP4 && data == FP4_WIDE)
        spread_mxfp4_scales(x, &job->rng);
}

/* A row of MXFP4 has its number as its largest scale. The others lie within fp16's reach of it, or
 * within bf16's, or anywhere below. */
static double pattern_scale(const Fp4Matrix *x, int64_t row, int64_t block) {
    static const int reaches[] = {1, 25, 127, 255};
    if (x->is.format == TLF_FORMAT_INT4)
        return wide_int4_scale(row + 37 * block);
    if (x->is.format == TLF_FORMAT_NVFP4)
        return finite_e4m3(x, row + 37 * block);
    int64_t top = row % 255, below = (row + block / 4) % reaches[block % 4];
    return (double)max64(top - below, 0);
}

/* MXFP4's two largest scales overflow fp32 with the larger codes. */
static unsigned pattern_code(const Fp4Matrix *x, Fp4Data data, int64_t row, int64_t k) {
    bool huge = x->is.format == TLF_FORMAT_MXFP4 && row % 255 > 252;
    return data == FP4_IDENTITY ? (row == k) * E2M1_ONE : (row + k) & (huge ? 0xB : 0xF);
}

static void fill_pattern(const Fp4Matrix *x, Fp4Data data) {
    for (int64_t number = 0; number < max64(x->count, 1) * x->rows; number++) {
        int64_t matrix = number / x->rows, row = number % x->rows;
        uint8_t *codes = AT(&x->codes->host, matrix, row);
        for (int64_t k = 0; k < x->k; k += 2)
            codes[k / 2] =
                (uint8_t)(pattern_code(x, data, row, k) | pattern_code(x, data, row, k + 1) << 4);
        for (int64_t block = 0; block < fp4_blocks(x); block++) {
            double scale = data == FP4_IDENTITY ? E4M3_ONE : pattern_scale(x, row, block);
            SET(&x->scales->host, scale, matrix, row, block);
            if (x->zeros)
                SET(&x->zeros->host, (double)((row / 3 + 5 * block) % 256), matrix, row, block);
        }
    }
}

static void block_scales(const Fp4Matrix *plain, tlf_tensor blocked, int padding) {
    view_fill_bytes(blocked, padding);
#pragma omp parallel for if (view_elements(&blocked) > PARALLEL_ELEMENTS)
    for (int64_t number = 0; number < blocked.shape[0] * plain->rows; number++) {
        int64_t matrix = number / plain->rows, row = number % plain->rows;
        const uint8_t *from = AT(&plain->scales->host, matrix, row);
        uint8_t *to = AT(&blocked, matrix);
        for (int64_t block = 0; block < plain->k / 16; block++)
            to[blocked_scale_offset(plain->k, row, block)] = from[block];
    }
}

void fp4_fill_globals(const Fp4Matrix *x) {
    double base = x->global == GLOBAL_BOTH ? 0.9 : x->global_value;
    for (int64_t i = 0; x->globals && i < x->globals->host.shape[0]; i++)
        SET(&x->globals->host, base * (1 + (double)(i % 7) / 8), i);
}

void fp4_fill(Job *job, const Fp4Matrix *x, Fp4Data data) {
    if (data == FP4_EVERY_PAIR || data == FP4_IDENTITY)
        fill_pattern(x, data);
    else
        fill_random(job, x, data);
    if (x->blocked)
        block_scales(x, x->blocked->host, NAN_BYTE);
    fp4_fill_globals(x);
}

void fp4_spoil_row(const Fp4Matrix *x, int64_t row) {
    tlf_tensor scales = view_slice(x->scales->host, 1, row, row + 1);
    view_fill_bytes(view_slice(scales, 2, fp4_blocks(x) - 1, fp4_blocks(x)), NAN_BYTE);
    if (x->blocked)
        block_scales(x, x->blocked->host, NAN_BYTE);
}

static void expect_blocked_scales(Job *job, const Array *out, const Fp4Matrix *want) {
    enum { TILE = 512 };
    tlf_tensor blocked = DENSE(TLF_U8, out->host.shape[0], out->host.shape[1]);
    const uint8_t *bytes = blocked.data = job_allocate(job, view_elements(&blocked), 1);
    block_scales(want, blocked, 0);
    int64_t count;
    const int64_t *tiles = job_sample_rows(job, view_elements(&blocked) / TILE, 64 * TILE, &count);
    Expectation *e = job_expect(job, out, count, TILE);
    for (int64_t i = 0; i < count; i++) {
        e->first[i] = tiles[i] * TILE;
        for (int64_t j = 0; j < TILE; j++)
            e->want[i * TILE + j] = bytes[e->first[i] + j];
    }
}

static bool has_nan_scale(const Fp4Matrix *x, int64_t matrix, int64_t row, int64_t block) {
    double scale = GET(&x->scales->host, matrix, row, block);
    return x->is.format == TLF_FORMAT_INT4
               ? isnan(scale)
               : scale == (x->is.format == TLF_FORMAT_MXFP4 ? E8M0_NAN : E4M3_NAN);
}

/* `part` is one of x's plain arrays. If `per_block` is not 0, so many of its elements belong to
 * each block, and may be anything under a NaN scale. */
static void expect_rows(Job *job, const Array *out, const Fp4Matrix *x, const Array *part,
                        int64_t per_block) {
    int64_t count, cols = part->host.shape[2], size = dtype_size(part->host.dtype);
    const int64_t *rows =
        job_sample_rows(job, max64(x->count, 1) * x->rows, 32 * (double)x->k, &count);
    Expectation *e = job_expect(job, out, count, cols);
#pragma omp parallel for if (count * cols > PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < count; i++) {
        int64_t matrix = rows[i] / x->rows, row = rows[i] % x->rows;
        const char *right = AT(&part->host, matrix, row);
        bool any = false;
        e->first[i] = rows[i] * cols;
        for (int64_t j = 0; j < cols; j++) {
            double value = load_element(right + j * size, part->host.dtype);
            if (per_block && j % per_block == 0)
                any = has_nan_scale(x, matrix, row, j / per_block);
            e->want[i * cols + j] = part == x->zeros ? fmod(value, 16) : value;
            e->tolerance[i * cols + j] = any ? -1 : 0;
        }
    }
}

void fp4_expect(Job *job, const Fp4Matrix *out, const Fp4Matrix *want, bool any_nan_codes) {
    int64_t block_bytes = block_length(want->is.format, want->is.block, want->k) / 2;
    expect_rows(job, out->codes, want, want->codes, any_nan_codes ? block_bytes : 0);
    if (out->scales)
        expect_rows(job, out->scales, want, want->scales, 0);
    if (out->zeros)
        expect_rows(job, out->zeros, want, want->zeros, any_nan_codes);
    if (out->blocked)
        expect_blocked_scales(job, out->blocked, want);
}
