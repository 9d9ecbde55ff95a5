/* Tilefish: fused attention, 4-bit GEMM, expert layers and block-sparse GEMM for transformers.
 *
 * Rules that hold for every call:
 *
 * - Arguments travel in a struct whose first field is its own size. Zero the struct, set
 *   `struct_size = sizeof(struct)`, and fill in what you need: zero always means the default.
 *   An option with a `has_` flag applies only if that is set. Later releases only append fields.
 * - A call returns a tlf_status, and tlf_last_error() explains a failure. A refused call writes
 *   nothing. The library never prints, exits or aborts; the one exception is that TILEFISH_LOG=1 in
 *   the environment prints each call's variant to stderr.
 * - The caller owns tensors and workspace. An output must not share a byte with another tensor or
 *   itself. Views may interleave, as the columns of one buffer do.
 * - A compute call never allocates device memory or synchronises. It is safe from any thread, and
 *   can be captured in a CUDA graph, the first call included. A CUDA call never runs on the CPU.
 * - A query reports the workspace that the fastest schedule needs. A call that is given less takes
 *   a schedule that needs none, where there is one and exec.variant allows it.
 * - The same input, device and variant give the same bits, if the workspace is there in both calls
 *   or in neither.
 */
#ifndef TILEFISH_H
#define TILEFISH_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TLF_API __attribute__((visibility("default")))

#define TLF_VERSION_MAJOR 0
#define TLF_VERSION_MINOR 2
#define TLF_VERSION_PATCH 0

/* The version of the loaded library, as "major.minor.patch". */
TLF_API const char *tlf_version(void);

/* ---------------------------------------------------------------------------------- Status */

typedef enum tlf_status {
    TLF_OK = 0,
    TLF_INVALID_ARGUMENT = 1, /* the call is wrong on any back end */
    TLF_UNSUPPORTED = 2,      /* it is well formed, but this back end or variant cannot run it */
    TLF_NO_DEVICE = 3,        /* no such GPU, no driver, or a build without CUDA */
    TLF_OUT_OF_MEMORY = 4,
    TLF_DRIVER_ERROR = 5
} tlf_status;

/* A few words for a status, such as "invalid argument". */
TLF_API const char *tlf_status_name(tlf_status status);

/* Why this thread's last failed call failed: the argument, its value and what was expected.
 * Never NULL. The text stays until the thread's next call. */
TLF_API const char *tlf_last_error(void);

/* --------------------------------------------------------------------------------- Tensors */

typedef enum tlf_dtype {
    TLF_NONE = 0, /* the tensor is absent */
    TLF_F16 = 1,
    TLF_BF16 = 2,
    TLF_F32 = 3,
    TLF_I32 = 4,
    TLF_I64 = 5,
    TLF_BOOL = 6, /* one byte; zero is false */
    TLF_U8 = 7,   /* raw bytes: pairs of 4-bit codes, 8-bit scales, prepacked weights */
    TLF_E4M3 = 8  /* FP8 e4m3fn */
} tlf_dtype;

#define TLF_MAX_DIMS 5

/* A view of memory on the device that the call runs on. A zeroed view is an absent tensor. */
typedef struct tlf_tensor {
    void *data;                    /* aligned to its element; may be NULL if there are none */
    int32_t dtype;                 /* a tlf_dtype */
    int32_t ndim;                  /* 0 to TLF_MAX_DIMS */
    int64_t shape[TLF_MAX_DIMS];   /* outermost first */
    int64_t strides[TLF_MAX_DIMS]; /* in elements, never negative; 0 repeats an input */
} tlf_tensor;

/* A view of densely packed row-major memory. */
TLF_API tlf_tensor tlf_contiguous(const void *data, tlf_dtype dtype, int ndim,
                                  const int64_t *shape);

/* ---------------------------------------------------------------- Where and how a call runs */

typedef enum tlf_backend { TLF_CPU = 0, TLF_CUDA = 1 } tlf_backend;

typedef struct tlf_exec {
    int32_t backend; /* a tlf_backend */
    int32_t device;  /* CUDA device ordinal */

    /* A CUstream or cudaStream_t. NULL is the default stream of the thread's context, a green one
     * included, or of the device's primary context if the thread has none on that device. */
    void *stream;

    /* Scratch memory on the device, 16-byte aligned and as large as the call's query asks. It may
     * hold garbage. Calls that can run at the same time need separate workspaces. */
    void *workspace;
    size_t workspace_bytes;

    /* NULL lets the library choose. Otherwise a name from tlf_variant_get(), optionally followed
     * by choices, as in "name,splits=4". Names and choices may change between releases. An unknown
     * one is an invalid argument; one that cannot serve the call is unsupported. */
    const char *variant;

    int32_t threads;  /* CPU threads; 0 is OpenMP's current setting */
    int32_t reserved; /* must be 0 */
} tlf_exec;

/* No call lowers precision unasked. */
typedef enum tlf_precision {
    TLF_EXACT = 0,
    TLF_FP8 = 1 /* a product may round both of its sides to e4m3, if that should be faster */
} tlf_precision;

/* What a call would do. A query checks the arguments as the call does, except the workspace, and
 * touches no tensor. */
typedef struct tlf_call_info {
    size_t struct_size;
    size_t workspace_bytes;
    char variant[96]; /* with its choices, in the form that tlf_exec.variant takes */

    /* The call's key in a tuning file; empty on the CPU, for a call that has no variants, and for
     * a product of two block-sparse plans. */
    char problem[320];
    int32_t tuning; /* a tlf_tuning_use */
    int32_t reserved;

    int32_t precision; /* the tlf_precision that it would compute in */
    int32_t reserved2;
} tlf_call_info;

typedef struct tlf_device_info {
    size_t struct_size;
    char name[128];
    int32_t supported;          /* whether this build has kernels for it */
    int32_t compute_capability; /* 90 for an H100; 0 for the CPU */
    int32_t processors;         /* multiprocessors, or the CPU's default thread count */
    int32_t driver_version;     /* the CUDA version that the driver supports: 13000 is 13.0 */
    int32_t clock_khz;          /* the highest processor clock; 0 if unknown */
    int32_t reserved;
    int64_t memory_bytes;
    int64_t cache_bytes;             /* the last level; 0 if unknown */
    int64_t memory_bytes_per_second; /* nominal; 0 if unknown */
} tlf_device_info;

/* Counts CUDA devices. With none, sets *count to 0 and returns TLF_NO_DEVICE with the reason. */
TLF_API tlf_status tlf_cuda_device_count(int32_t *count);
TLF_API tlf_status tlf_device_get(tlf_backend backend, int32_t device, tlf_device_info *info);

typedef enum tlf_operator {
    TLF_OP_ATTENTION = 0,
    TLF_OP_GEMM = 1, /* whose variants a layer of experts takes too */
    TLF_OP_NVFP4_GEMM = 1,
    TLF_OP_BSR_MATMUL = 2
} tlf_operator;

/* One kernel for an operator. One that serves fp16 also serves bf16. */
typedef struct tlf_variant_info {
    size_t struct_size;
    const char *name;  /* unique within its operator; static storage */
    int32_t backend;   /* a tlf_backend */
    int32_t available; /* whether the CPU, or the CUDA device asked about, can run it */
} tlf_variant_info;

TLF_API int32_t tlf_variant_count(tlf_operator op);
TLF_API tlf_status tlf_variant_get(tlf_operator op, int32_t index, int32_t cuda_device,
                                   tlf_variant_info *info);

/* ------------------------------------------------------------------------------- Attention */

/* out = softmax(mask(softcap(scale * q k^T))) v, accumulated in fp32.
 *
 * q, k, v and out are all fp16 or all bf16. Or k and v are e4m3, and then q may be too, with out
 * in either 16-bit type. Each head dim is a multiple of 8, or of 16 in e4m3, at most 512, and has
 * stride 1; their pointers and other strides are multiples of 16 bytes. Other layouts are
 * unsupported. Query head h reads KV head h / (heads / kv_heads).
 *
 * Where v is the first columns of k, with the same pointer and strides, as in MLA, k may have a
 * head dim of up to 576. On a GPU an e4m3 q needs Hopper, head dims of at most 256 and a cache
 * under 64 GiB; q k^T may then keep only about 14 bits.
 *
 * A query that sees no key gets output 0 and lse -inf (or its sink). Keys past a sequence's length
 * have no effect, whatever they hold. Lengths and offsets are read on the device and clamped to
 * the tensors; a page whose index is out of range reads as zeros. */
typedef struct tlf_attention_args {
    size_t struct_size;
    tlf_exec exec;

    tlf_tensor q;   /* [batch, seq_q, heads, dim]; with cu_seqlens_q, [tokens, heads, dim] */
    tlf_tensor k;   /* [batch, seq_k, kv_heads, dim]; with block_table, [pages, page_size, kv_heads,
                       dim]; otherwise with cu_seqlens_k, [tokens, kv_heads, dim] */
    tlf_tensor v;   /* shaped as k, but with a head dim of its own */
    tlf_tensor out; /* shaped as q, with v's head dim */
    tlf_tensor lse; /* optional fp32 output, the natural log of each row's sum of exponentials:
                       [batch, heads, seq_q], or with cu_seqlens_q [heads, tokens] */

    int32_t has_scale;
    float scale;   /* finite; the default is 1 / sqrt(dim) */
    float softcap; /* if positive, logits become softcap * tanh(logit / softcap) */

    /* Query i stands at key position p = i + (keys - queries) of its sequence, or with top_left at
     * p = i. Causal hides keys after p. A window shows keys p - window_left to p + window_right;
     * -1 leaves a side open. */
    int32_t causal;
    int32_t top_left;
    int32_t has_window;
    int64_t window_left;
    int64_t window_right;

    /* Optional [heads], fp32 or out's type: one more logit per head, with no value. Part of lse. */
    tlf_tensor sinks;
    /* Optional [batch, heads, seq_q, seq_k], where any size may be 1. Bool (true shows the key), or
     * additive in fp32 or a 16-bit q's type. It counts positions within each sequence: packed sides
     * have size max_seqlen, and paged keys max_pages * page_size. */
    tlf_tensor mask;

    /* These four are optional and int32, with stride 1 in their last dimension. */
    tlf_tensor kv_lengths;   /* [batch]: the keys in use, at most what the sequence has room for */
    tlf_tensor block_table;  /* [batch, max_pages]: each sequence's pages, in order */
    tlf_tensor cu_seqlens_q; /* [batch + 1]: where each sequence starts. Rows of out and lse that
                                belong to no sequence are left as they were, by default */
    tlf_tensor cu_seqlens_k; /* [batch + 1]. With block_table it gives only the lengths, and a
                                negative entry counts as 0 */
    int64_t max_seqlen_q;    /* with cu_seqlens_q: a longer sequence is cut to this. 0 is tokens */
    int64_t max_seqlen_k;    /* likewise with cu_seqlens_k; ignored with block_table */

    /* With cu_seqlens_q: rows that belong to no sequence get output 0 and lse -inf. */
    int32_t zero_unused_rows;
    int32_t reserved; /* must be 0 */

    /* Optional block-sparse attention. Each block of queries sees only the blocks of keys that the
     * first `count` entries of its list name, in any order. Blocks count positions within each
     * sequence. An index out of range is skipped, a repeated one counts once, and a count is
     * clamped to the list. Every other option still applies. On a GPU it needs the workspace.
     *
     * Both are int32. Batch and query blocks may be 1, and heads may be 1 or kv_heads. */
    tlf_tensor key_block_indices; /* [batch, heads, ceil(seq_q / query_block), most] */
    tlf_tensor key_block_counts;  /* [batch, heads, ceil(seq_q / query_block)] */
    int32_t query_block;          /* the queries in a block: 64 or 128; 0 is 128 */
    int32_t key_block;            /* the keys, likewise */

    /* Optional, for operands that are e4m3: fp32 [], [1] or [kv_heads], read on the device. The
     * operand is its bytes' values times its scale. A scale of q or k that the host knows can go
     * into `scale` instead, and one of v into `v_factor`, which must be finite. */
    tlf_tensor q_scale, k_scale, v_scale;
    int32_t has_v_factor;
    float v_factor;
} tlf_attention_args;

TLF_API tlf_status tlf_attention_query(const tlf_attention_args *args, tlf_call_info *info);
TLF_API tlf_status tlf_attention(const tlf_attention_args *args);

#define TLF_MAX_MERGE_PARTS 32

/* Joins attention results over disjoint sets of keys. One part at most may have had sinks. A part
 * whose lse is -inf is ignored. Shapes, types and layouts are those of tlf_attention's out and lse.
 * Needs no workspace. */
typedef struct tlf_attention_merge_args {
    size_t struct_size;
    tlf_exec exec;
    int64_t parts;          /* 1 to TLF_MAX_MERGE_PARTS */
    const tlf_tensor *outs; /* host arrays of `parts` views */
    const tlf_tensor *lses;
    tlf_tensor out;
    tlf_tensor lse; /* optional */
} tlf_attention_merge_args;

TLF_API tlf_status tlf_attention_merge(const tlf_attention_merge_args *args);

/* -------------------------------------------------------------------------- 4-bit matrices */

/* What a code means. Each format has one scale for every `block` values along K. */
typedef enum tlf_format {
    TLF_FORMAT_NVFP4 = 0, /* e2m1 * an e4m3fn scale, in blocks of 16. A variant whose name ends in
                             _fp4 takes no negative scale */
    TLF_FORMAT_MXFP4 = 1, /* e2m1 * 2^(scale - 127), in blocks of 32. A scale of 255 is NaN */
    TLF_FORMAT_INT4 = 2   /* (code - zero) * a 16-bit scale. Codes and zeros are 0 to 15 */
} tlf_format;

/* A stored layout keeps its number and meaning in every later release. A prepack holds codes,
 * scales and zeros together in `data`, as the kernels read them, and loses nothing. */
typedef enum tlf_layout {
    TLF_PLAIN = 0,
    TLF_BLOCKED = 1,      /* NVFP4 only: scales are in cuBLAS's 128 x 4 tiles */
    TLF_PREPACKED_V1 = 2, /* NVFP4 only. Prefer version 2, which has more kernels and TLF_FP8 */
    TLF_PREPACKED_V2 = 3
} tlf_layout;

/* A [rows, K] matrix, or L of them. K is a multiple of 16, and for MXFP4 of 32. A row has
 * ceil(K / block) blocks. Every tensor has stride 1 in its last dimension; for L matrices all but
 * `global_scales` have one more dimension in front. Calls take it by pointer. */
typedef struct tlf_matrix {
    size_t struct_size;
    int32_t format; /* a tlf_format */
    int32_t layout; /* a tlf_layout */

    tlf_tensor data;   /* TLF_U8 [rows, K/2], even k in the low nibble. Prepacked: [bytes], with
                          pointer and stride multiples of 16 */
    tlf_tensor scales; /* TLF_U8, or for INT4 fp16 or bf16: [rows, blocks]. Blocked: [bytes].
                          Prepacked: absent */
    tlf_tensor zeros;  /* plain INT4 with has_zeros: TLF_U8 [rows, blocks], of which only the low
                          nibbles are read */

    /* For INT4, in any layout; otherwise 0. */
    int32_t block;       /* 32, 64 or 128, or 0 for a whole row */
    int32_t scale_dtype; /* TLF_F16 or TLF_BF16 */
    int32_t has_zeros;   /* without them, every zero is 8 */

    /* Every value is multiplied by the product of these two, each 1 by default. */
    int32_t has_global_scale;
    float global_scale;
    int32_t reserved;         /* must be 0 */
    tlf_tensor global_scales; /* fp32 on the device: [1], or one per matrix or group */

    /* The matrix's shape. Unless it is prepacked, or for tlf_matrix_bytes(), each may be 0. */
    int64_t rows;
    int64_t k;
} tlf_matrix;

/* The bytes of `data`, `scales` and `zeros` that one densely stored matrix takes. It reads no
 * tensor's view. */
TLF_API tlf_status tlf_matrix_bytes(const tlf_matrix *matrix, int64_t *data_bytes,
                                    int64_t *scale_bytes, int64_t *zero_bytes);

/* Quantises x into out's data, scales and zeros, with the same bits on every back end. Each element
 * is divided by its block's stored scale times the global scale, and rounded to nearest even within
 * the codes. A block that holds NaN or infinity, or whose global scale on the device is not
 * positive and finite, gets a NaN scale. Padding is written as zeros.
 *
 * NVFP4: the scale is e4m3(amax / 6 / global), within [2^-9, 448], and 1 for a block of zeros.
 * MXFP4: it is the power of two that puts amax / global in (3.5, 7], within [2^-127, 2^127].
 * INT4:  it is amax / 7.5 / global, rounded to a positive finite number of its type, and 1 for a
 *        block of zeros. With has_zeros it is (high - low) / 15 / global, where low and high span
 *        the block and 0, and the zero is -low / (scale * global), rounded. An element is rounded
 *        before the zero is added. */
typedef struct tlf_quantize_args {
    size_t struct_size;
    tlf_exec exec;
    tlf_tensor x;          /* fp16, bf16 or fp32, [rows, K] or [L, rows, K]; the last stride is 1 */
    const tlf_matrix *out; /* plain or blocked. Its global scale is an input, unless: */

    /* NVFP4 only. If set, out->global_scales is an output, and out->has_global_scale must be 0. It
     * gets amax / (6 * 448) over the finite elements, of all of x ([1]) or of each matrix ([L]): 1
     * where amax is 0, and at least 2^-117, so that scale * global is never subnormal. */
    int32_t find_global_scale;
    int32_t reserved; /* must be 0 */
} tlf_quantize_args;

TLF_API tlf_status tlf_quantize_query(const tlf_quantize_args *args, tlf_call_info *info);
TLF_API tlf_status tlf_quantize(const tlf_quantize_args *args);

/* out = code's value * (block scale * global scale), in fp32 and then rounded. Needs no workspace.
 */
typedef struct tlf_dequantize_args {
    size_t struct_size;
    tlf_exec exec;
    const tlf_matrix *x; /* any layout */
    tlf_tensor out;      /* fp16, bf16 or fp32, [rows, K] or [L, rows, K]; the last stride is 1 */
} tlf_dequantize_args;

TLF_API tlf_status tlf_dequantize(const tlf_dequantize_args *args);

/* Copies a matrix from any layout of its format to any other: this makes a prepack, and undoes it.
 * Global scales are neither read nor written. Padding is written as zeros. Needs no workspace. */
typedef struct tlf_repack_args {
    size_t struct_size;
    tlf_exec exec;
    const tlf_matrix *x;
    const tlf_matrix *out;
} tlf_repack_args;

TLF_API tlf_status tlf_repack(const tlf_repack_args *args);

/* ------------------------------------------------------------------------------------ GEMM */

typedef enum tlf_activation {
    TLF_SILU = 0,
    TLF_GELU_TANH = 1,
    TLF_RELU_SQUARED = 2,
    TLF_CLAMPED_SILU = 3 /* see tlf_gate */
} tlf_activation;

/* A gated product is activation(g) * u. With TLF_CLAMPED_SILU, g is first cut to at most `limit`
 * and u to within +-limit, and it is g * sigmoid(slope * g) * (u + offset). gpt-oss has slope
 * 1.702, limit 7 and offset 1. Other activations need all three numbers to be 0. */
typedef struct tlf_gate {
    int32_t activation; /* a tlf_activation */
    float slope;        /* finite */
    float limit;        /* positive; may be infinity */
    float offset;       /* finite */
} tlf_gate;

#define TLF_MAX_GROUPS 1024

/* Plain:   out = a b^T + bias, or with `activate`, activation(a b^T + bias)
 * Gated:   out = activation(a b^T + bias) * (a b2^T + bias2)
 * Grouped: either, where rows ends[g - 1] to ends[g] of a meet matrix g of b and b2.
 *
 * Sums, global scales, biases and the gate are fp32. Rows may have any alignment, and the last
 * dimension of a and out has stride 1. Outside a grouped call, an operand without the L dimension
 * serves every batch entry. On a GPU, MXFP4 and INT4 weights must be prepacked.
 *
 * TLF_EXACT decodes NVFP4 and MXFP4 weights exactly, but for MXFP4 blocks whose scale is under
 * 2^-24 of their row's largest, where a GPU may take 0 if a is fp16 (2^-126 otherwise). A GPU
 * rounds INT4's scales and then its weights to a's type, or if that is e4m3 to the scales' own.
 * Here and below, a row's largest scale is taken over the blocks that hold more than zeros.
 *
 * With TLF_FP8 a Hopper GPU may multiply NVFP4 and MXFP4 of TLF_PREPACKED_V2 in e4m3. A row of a
 * then becomes e4m3(x * (1 / s)) * s, with s = amax / 448 and at least 2^-126; a row that holds NaN
 * or infinity gives NaN. An NVFP4 weight becomes e4m3(e2m1 * scale / 6) * 6. An MXFP4 weight
 * becomes e4m3(value / r) * r, with r its row's largest scale over 64. The sums keep about 14 bits.
 */
typedef struct tlf_gemm_args {
    size_t struct_size;
    tlf_exec exec;

    tlf_tensor a;       /* fp16, bf16 or e4m3, [M, K] or [L, M, K]; absent if a_matrix is given */
    tlf_tensor a_scale; /* optional, if a is e4m3: fp32, shaped as a without K. It scales rows */
    const tlf_matrix *a_matrix; /* NVFP4, as b then is. When grouped it may have one global scale
                                   per group */
    const tlf_matrix *b;        /* [N, K] or [L, N, K] */
    const tlf_matrix *b2;       /* optional: of b's shape and format, and prepacked as b is */
    tlf_tensor out;             /* fp16, bf16 or fp32: [M, N], or [L, M, N] if an operand has L */
    tlf_tensor bias;            /* optional: fp16, bf16 or fp32, [N] or [L, N] */
    tlf_tensor bias2;           /* likewise, with b2 */

    /* Optional int32 [L] with stride 1, L at most TLF_MAX_GROUPS: the running total of rows. It
     * makes the call grouped, with a [M, K] and out [M, N]. It is read on the device, where each
     * end is clamped between the one before and M. Rows past the last end get output 0. */
    tlf_tensor ends;

    tlf_gate gate;     /* with b2 or `activate`; otherwise all 0 */
    int32_t activate;  /* without b2: whether to apply the activation, which may not be clamped */
    int32_t precision; /* a tlf_precision */
} tlf_gemm_args;

TLF_API tlf_status tlf_gemm_query(const tlf_gemm_args *args, tlf_call_info *info);
TLF_API tlf_status tlf_gemm(const tlf_gemm_args *args);

/* --------------------------------------------------------------------------------- Experts */

/* A layer of experts. Slot j of token t goes to expert e = expert_ids[t][j] - first_expert:
 *
 *   hidden = activation(x[t] gate[e]^T + gate_bias[e]) * (x[t] up[e]^T + up_bias[e])
 *   out[t] = the sum over j of expert_weights[t][j] * (hidden down[e]^T + down_bias[e])
 *
 * Without `gate`, hidden = activation(x[t] up[e]^T + up_bias[e]). Both products are tlf_gemm's, and
 * round their results to x's type. The sum is fp32, in the order of j. A slot whose e is outside
 * [0, E) adds nothing, whatever its weight, and a repeated id counts each time. Ids are read on the
 * device, so one captured graph serves any routing. On a GPU it needs the workspace. */
typedef struct tlf_moe_args {
    size_t struct_size;
    tlf_exec exec; /* a variant, if given, is a GEMM's, and serves both products. A query names that
                      of the first */

    tlf_tensor x;              /* fp16 or bf16, [tokens, H]; the last stride is 1 */
    tlf_tensor expert_ids;     /* int32 or int64, [tokens, top_k] */
    tlf_tensor expert_weights; /* fp16, bf16 or fp32, [tokens, top_k] */
    tlf_tensor out;            /* fp16, bf16 or fp32, [tokens, H]; the last stride is 1 */

    const tlf_matrix *gate; /* optional: as `up`, by the rules for b and b2 */
    const tlf_matrix *up;   /* [E, I, H], with E from 1 to TLF_MAX_GROUPS */
    const tlf_matrix *down; /* [E, H, I] */
    tlf_tensor gate_bias;   /* each is optional: fp16, bf16 or fp32, [E, I], [E, I] and [E, H] */
    tlf_tensor up_bias;
    tlf_tensor down_bias;

    tlf_gate activation;
    int32_t precision; /* a tlf_precision */

    /* If set, a slot's weight multiplies x[t], which is then rounded, in place of the result. */
    int32_t weights_first;

    /* For a shard of a layer. The total only guides the choice of kernels. It is at least
     * first_expert + E, which is its default. */
    int64_t first_expert;
    int64_t total_experts;
} tlf_moe_args;

TLF_API tlf_status tlf_moe_query(const tlf_moe_args *args, tlf_call_info *info);
TLF_API tlf_status tlf_moe(const tlf_moe_args *args);

/* --------------------------------------------------------------- The steps between products */

/* Both calls compute in fp32 and need no workspace. The last dimension of each tensor of values,
 * weights or angles is a multiple of 8 and has stride 1, and its pointer and other strides are
 * multiples of 16 bytes. Other layouts are unsupported. */

/* sum = x + residual, rounded to x's type
 * out = sum / sqrt(mean(sum^2) + eps) * (weight + weight_offset), rounded to x's type
 *
 * An e4m3 out holds those rounded rows as TLF_FP8 would round them for tlf_gemm, which takes out
 * and out_scale as its a and a_scale. A row's bits do not depend on the other rows.
 *
 * To work in place, sum and out may each be the very same view as x or residual. */
typedef struct tlf_add_rms_norm_args {
    size_t struct_size;
    tlf_exec exec;

    tlf_tensor x;         /* fp16 or bf16, [rows, width]; the width is at most 32768 */
    tlf_tensor residual;  /* optional: as x */
    tlf_tensor weight;    /* fp16, bf16 or fp32, [width] */
    tlf_tensor sum;       /* optional output: as x */
    tlf_tensor out;       /* shaped as x, of its type or e4m3 */
    tlf_tensor out_scale; /* an output if out is e4m3, and otherwise absent: fp32 [rows] */

    float eps;           /* finite, and 0 or more */
    float weight_offset; /* finite. Gemma's is 1 */
} tlf_add_rms_norm_args;

TLF_API tlf_status tlf_add_rms_norm(const tlf_add_rms_norm_args *args);

/* Writes each token's keys and values to its slot of the caches. On the way, each head of q and k
 * may be normalised, and then rotated. Only the results are rounded. q, k and v may be the columns
 * of one product.
 *
 * Slot s is row s % page_size of page s / page_size. An unpaged [batch, seq_k, kv_heads, dim] cache
 * has one page for each sequence. A token whose slot is negative or past the cache writes only
 * q_out. A slot that two tokens name gets an unspecified mixture of both. */
typedef struct tlf_kv_append_args {
    size_t struct_size;
    tlf_exec exec;

    tlf_tensor k;       /* fp16 or bf16, [tokens, kv_heads, dim] */
    tlf_tensor v;       /* optional: as k, but with a head dim of its own */
    tlf_tensor k_cache; /* of k's type or e4m3: [pages, page_size, kv_heads, dim], or
                           [slots, kv_heads, dim] */
    tlf_tensor v_cache; /* with v: shaped as k_cache, with v's head dim; of v's type or e4m3 */
    tlf_tensor slots;   /* int32 or int64, [tokens] */

    /* Only for an e4m3 cache, which gets x / scale, saturating at 448. The scale is the product of
     * a tensor and a factor, each 1 by default. */
    tlf_tensor k_scale; /* fp32 on the device: [], [1] or [kv_heads] */
    tlf_tensor v_scale;
    float k_factor; /* positive and finite */
    float v_factor;

    tlf_tensor q;     /* optional: of k's type, [tokens, heads, dim] */
    tlf_tensor q_out; /* with q: as q. It may be the very same view */

    /* Each is optional: fp16, bf16 or fp32, [dim]. It is the weight of an RMS norm over each head,
     * with eps and weight_offset as in tlf_add_rms_norm. With neither, those two are 0. */
    tlf_tensor q_norm;
    tlf_tensor k_norm;
    float eps;
    float weight_offset;

    /* The optional rotary embedding turns pair i of a head, (a, b), into (a cos - b sin,
     * b cos + a sin), by column i of its token's row in the tables. Counted from rotary_start, the
     * pair is elements i and i + pairs, or if interleaved, 2i and 2i + 1. The rest do not turn. */
    tlf_tensor cos;       /* fp16, bf16 or fp32, [rows, pairs] */
    tlf_tensor sin;       /* as cos */
    tlf_tensor positions; /* int32 or int64, [tokens]: each token's row, clamped to the tables. If
                             it is absent, the tables have one row for each token */
    int32_t interleaved;
    int32_t rotary_start; /* a multiple of 16 */
} tlf_kv_append_args;

TLF_API tlf_status tlf_kv_append(const tlf_kv_append_args *args);

/* ----------------------------------------------------------------------------------- NVFP4 */

/* These are tlf_gemm and the conversions for NVFP4 alone, in exact precision, with the matrix by
 * value. New programs need none of them. */

/* The same layouts and numbers as tlf_layout. */
typedef enum tlf_nvfp4_layout {
    TLF_NVFP4_PLAIN = 0,        /* scales are [rows, K/16] */
    TLF_NVFP4_BLOCKED = 1,      /* scales are in cuBLAS's 128 x 4 tiles */
    TLF_NVFP4_PREPACKED_V1 = 2, /* codes and scales together in `data`, as the kernels read them */
    TLF_NVFP4_PREPACKED_V2 = 3  /* likewise: TLF_PREPACKED_V2 */
} tlf_nvfp4_layout;

/* A [rows, K] matrix, or L of them, of values e2m1 * block scale * global scale. K is a multiple of
 * 16. `data` and `scales` are TLF_U8 with stride 1 in their last dimension; for L matrices both
 * have one more dimension in front. */
typedef struct tlf_nvfp4 {
    tlf_tensor data;   /* [rows, K/2], even k in the low nibble. Prepacked: [bytes], with pointer
                          and stride multiples of 16 */
    tlf_tensor scales; /* e4m3fn. Plain: [rows, K/16]. Blocked: [bytes]. Prepacked: absent */
    int32_t layout;    /* a tlf_nvfp4_layout */

    /* The global scale is the product of these two, each 1 by default. */
    int32_t has_global_scale;
    float global_scale;
    int32_t reserved;         /* must be 0 */
    tlf_tensor global_scales; /* fp32 on the device: [1], or one per matrix or group */

    int64_t rows; /* prepacked only: the matrix's shape */
    int64_t k;
} tlf_nvfp4;

/* The bytes of `data` and of `scales` that one densely stored [rows, k] matrix takes. */
TLF_API tlf_status tlf_nvfp4_bytes(tlf_nvfp4_layout layout, int64_t rows, int64_t k,
                                   int64_t *data_bytes, int64_t *scale_bytes);

/* Plain:   out = a b^T + bias
 * Gated:   out = activation(a b^T) * (a b2^T)
 * Grouped: either, where rows ends[g - 1] to ends[g] of a meet matrix g of b and b2.
 *
 * Weights are decoded exactly; sums, global scales, bias and the gate are fp32. Rows may have any
 * alignment, and the last dimension of a and out has stride 1. Outside a grouped call, an operand
 * without the L dimension serves every batch entry. */
typedef struct tlf_nvfp4_gemm_args {
    size_t struct_size;
    tlf_exec exec;

    tlf_tensor a;      /* fp16 or bf16, [M, K] or [L, M, K]; absent if a_nvfp4 is given */
    tlf_nvfp4 a_nvfp4; /* any layout. When grouped it may have one global scale per group */
    tlf_nvfp4 b;       /* [N, K] or [L, N, K] */
    tlf_nvfp4 b2;      /* optional: shaped as b, and prepacked as b is */
    tlf_tensor out;    /* fp16, bf16 or fp32: [M, N], or [L, M, N] if an operand has L */
    tlf_tensor bias;   /* optional, not with b2: fp16, bf16 or fp32, [N] or [L, N] */

    /* Optional int32 [L] with stride 1, L at most 512: the running total of rows. It makes the call
     * grouped, with a [M, K] and out [M, N]. It is read on the device, where each end is clamped
     * between the one before and M. Rows past the last end get output 0. */
    tlf_tensor ends;

    int32_t activation; /* a tlf_activation; used with b2 */
    int32_t reserved;   /* must be 0 */
} tlf_nvfp4_gemm_args;

TLF_API tlf_status tlf_nvfp4_gemm_query(const tlf_nvfp4_gemm_args *args, tlf_call_info *info);
TLF_API tlf_status tlf_nvfp4_gemm(const tlf_nvfp4_gemm_args *args);

/* Quantises x into out.data and out.scales, with the same bits on every back end.
 *
 * A block's scale is e4m3(block amax / 6 / global), kept within [2^-9, 448], and 1 for a block of
 * zeros. Each element is divided by scale * global, rounded to nearest even, and saturates at 6. A
 * block that holds NaN or infinity, or whose global scale on the device is not positive and finite,
 * gets a NaN scale. Padding is written as zeros. */
typedef struct tlf_nvfp4_quantize_args {
    size_t struct_size;
    tlf_exec exec;
    tlf_tensor x;  /* fp16, bf16 or fp32, [rows, K] or [L, rows, K]; the last stride is 1 */
    tlf_nvfp4 out; /* plain or blocked. Its global scale is an input, unless: */

    /* If set, out.global_scales is an output, and out.has_global_scale must be 0. It gets
     * amax / (6 * 448) over the finite elements, of all of x ([1]) or of each matrix ([L]): 1 where
     * amax is 0, and at least 2^-117, so that scale * global is never subnormal. */
    int32_t find_global_scale;
    int32_t reserved; /* must be 0 */
} tlf_nvfp4_quantize_args;

TLF_API tlf_status tlf_nvfp4_quantize_query(const tlf_nvfp4_quantize_args *args,
                                            tlf_call_info *info);
TLF_API tlf_status tlf_nvfp4_quantize(const tlf_nvfp4_quantize_args *args);

/* out = e2m1 * (block scale * global scale), in fp32 and then rounded. Needs no workspace. */
typedef struct tlf_nvfp4_dequantize_args {
    size_t struct_size;
    tlf_exec exec;
    tlf_nvfp4 x;    /* any layout */
    tlf_tensor out; /* fp16, bf16 or fp32, [rows, K] or [L, rows, K]; the last stride is 1 */
} tlf_nvfp4_dequantize_args;

TLF_API tlf_status tlf_nvfp4_dequantize(const tlf_nvfp4_dequantize_args *args);

/* Copies codes and block scales from any layout to any other: this makes a prepack, and undoes it.
 * Global scales are neither read nor written. Padding is written as zeros. Needs no workspace. */
typedef struct tlf_nvfp4_repack_args {
    size_t struct_size;
    tlf_exec exec;
    tlf_nvfp4 x;
    tlf_nvfp4 out;
} tlf_nvfp4_repack_args;

TLF_API tlf_status tlf_nvfp4_repack(const tlf_nvfp4_repack_args *args);

/* ---------------------------------------------------------------------------- Block-sparse */

/* A planned block-sparse matrix. It owns a copy of the values, and serves any N on any stream. */
typedef struct tlf_bsr tlf_bsr;

/* Block columns may come in any order, and duplicates are summed. Blocks in the last block row and
 * column may overhang the matrix; what lies outside is ignored. */
typedef struct tlf_bsr_create_args {
    size_t struct_size;
    tlf_exec exec; /* where the plan will live. A variant given here binds the plan to it */
    int64_t rows;
    int64_t cols;
    tlf_tensor row_offsets; /* in HOST memory, int32 or int64: [ceil(rows / block height) + 1] */
    tlf_tensor col_indices; /* in HOST memory, int32 or int64: [blocks] */
    tlf_tensor values;      /* on the device, fp16 or bf16: [blocks, block height, block width] */

    /* Where it is faster, a plan may merge blocks into larger ones and store the zeros between,
     * within 5 times the storage. Set this to forbid it. */
    int32_t no_merge;

    /* The N for which a GPU plan should choose its format. Any N works. With 0 it favours a wide b,
     * and if it may merge, it may keep a second copy for few columns, within the same limit. */
    int32_t typical_n;
} tlf_bsr_create_args;

/* Allocates and synchronises, so it cannot be captured. *plan is written only on success. */
TLF_API tlf_status tlf_bsr_create(const tlf_bsr_create_args *args, tlf_bsr **plan);

/* Waits for the plan's device, then frees the plan. NULL is allowed. */
TLF_API void tlf_bsr_destroy(tlf_bsr *plan);

typedef struct tlf_bsr_info {
    size_t struct_size;
    int64_t rows;
    int64_t cols;
    int64_t block_height; /* of the blocks that the plan stores, which may not be those given */
    int64_t block_width;
    int64_t blocks;
    int64_t bytes;  /* the memory that the plan holds on its device */
    int32_t dtype;  /* a tlf_dtype */
    int32_t merged; /* whether blocks were merged for speed */
} tlf_bsr_info;

TLF_API tlf_status tlf_bsr_describe(const tlf_bsr *plan, tlf_bsr_info *info);

/* Replaces the values and keeps the pattern. It is a compute call that writes the plan, so order it
 * against the products that read the plan. Needs no workspace. */
typedef struct tlf_bsr_update_args {
    size_t struct_size;
    tlf_exec exec; /* on the plan's device */
    tlf_bsr *plan;
    tlf_tensor values; /* of the shape and type that the plan was made with */
} tlf_bsr_update_args;

TLF_API tlf_status tlf_bsr_update(const tlf_bsr_update_args *args);

/* out = a b, accumulated in fp32. Every element of out is written. b and out may each be row- or
 * column-major (one stride is 1), with any alignment. */
typedef struct tlf_bsr_matmul_args {
    size_t struct_size;
    tlf_exec exec; /* on the plan's device */
    const tlf_bsr *a;
    tlf_tensor b;   /* [cols, N], of a's type */
    tlf_tensor out; /* [rows, N]: fp16, bf16 or fp32 */
} tlf_bsr_matmul_args;

TLF_API tlf_status tlf_bsr_matmul_query(const tlf_bsr_matmul_args *args, tlf_call_info *info);
TLF_API tlf_status tlf_bsr_matmul(const tlf_bsr_matmul_args *args);

/* The plan for a b, where both are block-sparse. It holds no values: each product reads those that
 * the two plans have then, so updates need no new planning. It also keeps both plans alive. They
 * may be destroyed first, and their memory is then freed with the last product that uses it. */
typedef struct tlf_bsr_product tlf_bsr_product;

typedef struct tlf_bsr_product_create_args {
    size_t struct_size;
    tlf_exec exec; /* on the device of both plans. A variant given here binds the product to it */
    tlf_bsr *a;
    tlf_bsr *b; /* of a's type, with as many rows as a has columns, and any block size; may be a */
} tlf_bsr_product_create_args;

/* Allocates and synchronises, so it cannot be captured. *product is written only on success. */
TLF_API tlf_status tlf_bsr_product_create(const tlf_bsr_product_create_args *args,
                                          tlf_bsr_product **product);

/* Waits for the product's device, then frees it. NULL is allowed. */
TLF_API void tlf_bsr_product_destroy(tlf_bsr_product *product);

/* out = a b, accumulated in fp32. Every element of out is written. It may be row- or column-major
 * (one stride is 1), with any alignment. Order this call against updates of either plan. */
typedef struct tlf_bsr_product_matmul_args {
    size_t struct_size;
    tlf_exec exec; /* on the product's device. A GPU variant, if given, must be the one planned */
    const tlf_bsr_product *product;
    tlf_tensor out; /* [a's rows, b's columns]: fp16, bf16 or fp32 */
} tlf_bsr_product_matmul_args;

TLF_API tlf_status tlf_bsr_product_matmul_query(const tlf_bsr_product_matmul_args *args,
                                                tlf_call_info *info);
TLF_API tlf_status tlf_bsr_product_matmul(const tlf_bsr_product_matmul_args *args);

/* ---------------------------------------------------------------------------------- Tuning */

/* `tilefish tune` writes a file of the fastest variant for each GPU and problem. A CUDA call that
 * names no variant takes its entry's. An entry that is stale, because its variant is unknown or
 * cannot serve the call with the workspace that it was given, gives way to the library's choice.
 *
 * Until one of the functions below succeeds, the file is the one that TILEFISH_TUNING names in the
 * environment, read by the first such call. If it is missing or damaged, all such calls and their
 * queries fail with the reason. */
typedef enum tlf_tuning_use { TLF_UNTUNED = 0, TLF_TUNED = 1, TLF_TUNING_STALE = 2 } tlf_tuning_use;

/* Replaces the process's entries with the file's; NULL leaves none. It is safe while other threads
 * make calls, but can change the workspace that a call needs, so query again.
 *
 * A failure changes nothing. A file that cannot be read is an invalid argument, and so is a damaged
 * one, whose message begins "path:line: ". A later version of the format is unsupported. */
TLF_API tlf_status tlf_tuning_load(const char *path);

/* The same for a file's contents, which need no terminator and are not kept. */
TLF_API tlf_status tlf_tuning_load_text(const char *text, size_t bytes);

#ifdef __cplusplus
}
#endif

#endif
