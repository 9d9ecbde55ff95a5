/* Builds, fills and compares NVFP4 operands. */
#include "cases/fp4_matrix.h"

#include "reference/reference.h"

/* [matrices, ...] bytes. Without a leading dimension, it is there but hidden from the library. */
static Array *byte_array(Job *job, const Fp4Matrix *x, const char *name, Role role, int64_t pad,
                         int64_t shift, int ndim, const int64_t *shape) {
    Array *array = job_array(job, name, role, view_layout(TLF_U8, NULL, pad, ndim, shape), shift);
    array->squeezed = !x->count;
    return array;
}

const char *fp4_describe(Job *job, Fp4Matrix *x, Role role) {
    int64_t matrices = max64(x->count, 1);
    bool output = role == ROLE_OUTPUT, packed = x->layout == TLF_NVFP4_PREPACKED_V1;
    bool blocked = x->layout == TLF_NVFP4_BLOCKED;
    if (!(output && packed))
        x->codes = byte_array(job, x, "data", packed ? ROLE_SOURCE : role, x->pad, x->shift,
                              SHAPE(matrices, x->rows, x->k / 2));
    if (!(output && (packed || blocked)))
        x->scales = byte_array(job, x, "scales",
                               packed    ? ROLE_SOURCE
                               : blocked ? ROLE_HOST
                                         : role,
                               x->pad, x->shift, SHAPE(matrices, x->rows, x->k / 16));
    if (blocked)
        x->blocked = byte_array(job, x, "scales", role, x->pad, x->shift,
                                SHAPE(matrices, blocked_scale_bytes(x->rows, x->k)));
    if (packed) {
        int64_t bytes, scale_bytes;
        if (tlf_nvfp4_bytes(TLF_NVFP4_PREPACKED_V1, x->rows, x->k, &bytes, &scale_bytes) != TLF_OK)
            return tlf_last_error();
        x->packed = byte_array(job, x, "prepack", output ? role : ROLE_DERIVED, 16 * x->pad,
                               16 * x->shift, SHAPE(matrices, bytes));
    }
    if (x->global >= GLOBAL_DEVICE) {
        int64_t count = x->global == GLOBAL_DEVICE ? 1 : max64(x->global_count, 1);
        x->globals = job_array(job, "global_scales", x->finds_globals ? ROLE_OUTPUT : ROLE_INPUT,
                               DENSE(TLF_F32, count), 1);
    }
    return NULL;
}

static unsigned finite_scale(int64_t number) {
    return (unsigned)(number % 254 < E4M3_NAN ? number % 254 : number % 254 + 1);
}

static void fill_random(Job *job, const Fp4Matrix *x, Fp4Data data) {
    Palette codes, scales;
    for (int i = 0; i < PALETTE_SIZE; i++) {
        codes.bits[i] = i & (data == FP4_GPUMODE ? 0xBB : 0xFF);
        scales.bits[i] = data == FP4_MODEL     ? 0x08u + i % 32
                         : data == FP4_GPUMODE ? e4m3_encode((double)i / PALETTE_SIZE)
                         : data == FP4_WIDE    ? finite_scale(i)
                                               : i & 0xFFu;
    }
    view_fill(x->codes->host, &codes, &job->rng);
    view_fill(x->scales->host, &scales, &job->rng);
}

static unsigned pattern_code(Fp4Data data, int64_t row, int64_t k) {
    return data == FP4_IDENTITY ? (row == k) * E2M1_ONE : (row + k) % 16;
}

static void fill_pattern(const Fp4Matrix *x, Fp4Data data) {
    for (int64_t number = 0; number < max64(x->count, 1) * x->rows; number++) {
        int64_t matrix = number / x->rows, row = number % x->rows;
        uint8_t *codes = AT(&x->codes->host, matrix, row);
        uint8_t *scales = AT(&x->scales->host, matrix, row);
        for (int64_t k = 0; k < x->k; k += 2)
            codes[k / 2] =
                (uint8_t)(pattern_code(data, row, k) | pattern_code(data, row, k + 1) << 4);
        for (int64_t block = 0; block < x->k / 16; block++)
            scales[block] = data == FP4_IDENTITY ? E4M3_ONE : finite_scale(row + 37 * block);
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

static tlf_nvfp4 plain_operand(const Fp4Matrix *x, int set) {
    return (tlf_nvfp4){.data = array_tensor(x->codes, set), .scales = array_tensor(x->scales, set)};
}

tlf_nvfp4 fp4_operand(const Fp4Matrix *x, int set) {
    tlf_nvfp4 operand = {.layout = (int32_t)x->layout};
    if (set == HOST_SET || x->layout == TLF_NVFP4_PLAIN) {
        operand = plain_operand(x, set);
    } else if (x->blocked) {
        operand.data = array_tensor(x->codes, set);
        operand.scales = array_tensor(x->blocked, set);
    } else {
        operand.data = array_tensor(x->packed, set);
        operand.rows = x->rows;
        operand.k = x->k;
    }
    operand.has_global_scale = x->global == GLOBAL_HOST || x->global == GLOBAL_BOTH;
    operand.global_scale = operand.has_global_scale ? (float)x->global_value : 0;
    operand.global_scales = array_tensor(x->globals, set);
    return operand;
}

tlf_status fp4_repack(const Job *job, tlf_nvfp4 from, tlf_nvfp4 to) {
    tlf_nvfp4_repack_args args = {
        .struct_size = sizeof args, .exec = job->exec, .x = from, .out = to};
    args.exec.variant = NULL;
    return tlf_nvfp4_repack(&args);
}

tlf_status fp4_prepack(const Job *job, const Fp4Matrix *x) {
    return x->packed ? fp4_repack(job, plain_operand(x, 0), fp4_operand(x, 0)) : TLF_OK;
}

double fp4_bytes_per_matrix(const Fp4Matrix *x) {
    return (double)x->rows * (double)x->k * (1.0 / 2 + 1.0 / 16);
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

void fp4_expect(Job *job, const Fp4Matrix *out, const Fp4Matrix *want, bool any_nan_codes) {
    int64_t count, bytes = out->k / 2, blocks = out->k / 16;
    const int64_t *rows =
        job_sample_rows(job, max64(out->count, 1) * out->rows, 32 * (double)out->k, &count);
    Expectation *codes = job_expect(job, out->codes, count, bytes);
    Expectation *scales = out->scales ? job_expect(job, out->scales, count, blocks) : NULL;
    for (int64_t i = 0; i < count; i++) {
        int64_t matrix = rows[i] / out->rows, row = rows[i] % out->rows;
        const uint8_t *right_codes = AT(&want->codes->host, matrix, row);
        const uint8_t *right_scales = AT(&want->scales->host, matrix, row);
        codes->first[i] = rows[i] * bytes;
        for (int64_t j = 0; j < bytes; j++) {
            codes->want[i * bytes + j] = right_codes[j];
            codes->tolerance[i * bytes + j] =
                any_nan_codes && right_scales[j / 8] == E4M3_NAN ? -1 : 0;
        }
        for (int64_t j = 0; scales && j < blocks; j++) {
            scales->first[i] = rows[i] * blocks;
            scales->want[i * blocks + j] = right_scales[j];
        }
    }
    if (out->blocked)
        expect_blocked_scales(job, out->blocked, want);
}
