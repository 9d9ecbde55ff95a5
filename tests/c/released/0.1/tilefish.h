/* The header of release 0.1, without its comments. Never edit it. */
#ifndef TILEFISH_H
#define TILEFISH_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TLF_API __attribute__((visibility("default")))
#define TLF_VERSION_MAJOR 0
#define TLF_VERSION_MINOR 1
#define TLF_VERSION_PATCH 0
TLF_API const char *tlf_version(void);

typedef enum tlf_status {
    TLF_OK = 0,
    TLF_INVALID_ARGUMENT = 1,
    TLF_UNSUPPORTED = 2,
    TLF_NO_DEVICE = 3,
    TLF_OUT_OF_MEMORY = 4,
    TLF_DRIVER_ERROR = 5
} tlf_status;
TLF_API const char *tlf_status_name(tlf_status status);
TLF_API const char *tlf_last_error(void);

typedef enum tlf_dtype {
    TLF_NONE = 0,
    TLF_F16 = 1,
    TLF_BF16 = 2,
    TLF_F32 = 3,
    TLF_I32 = 4,
    TLF_I64 = 5,
    TLF_BOOL = 6,
    TLF_U8 = 7
} tlf_dtype;
#define TLF_MAX_DIMS 5

typedef struct tlf_tensor {
    void *data;
    int32_t dtype;
    int32_t ndim;
    int64_t shape[TLF_MAX_DIMS];
    int64_t strides[TLF_MAX_DIMS];
} tlf_tensor;
TLF_API tlf_tensor tlf_contiguous(const void *data, tlf_dtype dtype, int ndim,
                                  const int64_t *shape);
typedef enum tlf_backend { TLF_CPU = 0, TLF_CUDA = 1 } tlf_backend;

typedef struct tlf_exec {
    int32_t backend;
    int32_t device;
    void *stream;
    void *workspace;
    size_t workspace_bytes;
    const char *variant;
    int32_t threads;
    int32_t reserved;
} tlf_exec;

typedef struct tlf_call_info {
    size_t struct_size;
    size_t workspace_bytes;
    char variant[96];
    char problem[320];
    int32_t tuning;
    int32_t reserved;
} tlf_call_info;

typedef struct tlf_device_info {
    size_t struct_size;
    char name[128];
    int32_t supported;
    int32_t compute_capability;
    int32_t processors;
    int32_t driver_version;
    int32_t clock_khz;
    int32_t reserved;
    int64_t memory_bytes;
    int64_t cache_bytes;
    int64_t memory_bytes_per_second;
} tlf_device_info;
TLF_API tlf_status tlf_cuda_device_count(int32_t *count);
TLF_API tlf_status tlf_device_get(tlf_backend backend, int32_t device, tlf_device_info *info);

typedef enum tlf_operator {
    TLF_OP_ATTENTION = 0,
    TLF_OP_NVFP4_GEMM = 1,
    TLF_OP_BSR_MATMUL = 2
} tlf_operator;

typedef struct tlf_variant_info {
    size_t struct_size;
    const char *name;
    int32_t backend;
    int32_t available;
} tlf_variant_info;
TLF_API int32_t tlf_variant_count(tlf_operator op);
TLF_API tlf_status tlf_variant_get(tlf_operator op, int32_t index, int32_t cuda_device,
                                   tlf_variant_info *info);

typedef struct tlf_attention_args {
    size_t struct_size;
    tlf_exec exec;
    tlf_tensor q;
    tlf_tensor k;
    tlf_tensor v;
    tlf_tensor out;
    tlf_tensor lse;
    int32_t has_scale;
    float scale;
    float softcap;
    int32_t causal;
    int32_t top_left;
    int32_t has_window;
    int64_t window_left;
    int64_t window_right;
    tlf_tensor sinks;
    tlf_tensor mask;
    tlf_tensor kv_lengths;
    tlf_tensor block_table;
    tlf_tensor cu_seqlens_q;
    tlf_tensor cu_seqlens_k;
    int64_t max_seqlen_q;
    int64_t max_seqlen_k;
} tlf_attention_args;
TLF_API tlf_status tlf_attention_query(const tlf_attention_args *args, tlf_call_info *info);
TLF_API tlf_status tlf_attention(const tlf_attention_args *args);
#define TLF_MAX_MERGE_PARTS 32

typedef struct tlf_attention_merge_args {
    size_t struct_size;
    tlf_exec exec;
    int64_t parts;
    const tlf_tensor *outs;
    const tlf_tensor *lses;
    tlf_tensor out;
    tlf_tensor lse;
} tlf_attention_merge_args;
TLF_API tlf_status tlf_attention_merge(const tlf_attention_merge_args *args);

typedef enum tlf_nvfp4_layout {
    TLF_NVFP4_PLAIN = 0,
    TLF_NVFP4_BLOCKED = 1,
    TLF_NVFP4_PREPACKED_V1 = 2
} tlf_nvfp4_layout;

typedef struct tlf_nvfp4 {
    tlf_tensor data;
    tlf_tensor scales;
    int32_t layout;
    int32_t has_global_scale;
    float global_scale;
    int32_t reserved;
    tlf_tensor global_scales;
    int64_t rows;
    int64_t k;
} tlf_nvfp4;
TLF_API tlf_status tlf_nvfp4_bytes(tlf_nvfp4_layout layout, int64_t rows, int64_t k,
                                   int64_t *data_bytes, int64_t *scale_bytes);
typedef enum tlf_activation { TLF_SILU = 0, TLF_GELU_TANH = 1 } tlf_activation;

typedef struct tlf_nvfp4_gemm_args {
    size_t struct_size;
    tlf_exec exec;
    tlf_tensor a;
    tlf_nvfp4 a_nvfp4;
    tlf_nvfp4 b;
    tlf_nvfp4 b2;
    tlf_tensor out;
    tlf_tensor bias;
    tlf_tensor ends;
    int32_t activation;
    int32_t reserved;
} tlf_nvfp4_gemm_args;
TLF_API tlf_status tlf_nvfp4_gemm_query(const tlf_nvfp4_gemm_args *args, tlf_call_info *info);
TLF_API tlf_status tlf_nvfp4_gemm(const tlf_nvfp4_gemm_args *args);

typedef struct tlf_nvfp4_quantize_args {
    size_t struct_size;
    tlf_exec exec;
    tlf_tensor x;
    tlf_nvfp4 out;
    int32_t find_global_scale;
    int32_t reserved;
} tlf_nvfp4_quantize_args;
TLF_API tlf_status tlf_nvfp4_quantize_query(const tlf_nvfp4_quantize_args *args,
                                            tlf_call_info *info);
TLF_API tlf_status tlf_nvfp4_quantize(const tlf_nvfp4_quantize_args *args);

typedef struct tlf_nvfp4_dequantize_args {
    size_t struct_size;
    tlf_exec exec;
    tlf_nvfp4 x;
    tlf_tensor out;
} tlf_nvfp4_dequantize_args;
TLF_API tlf_status tlf_nvfp4_dequantize(const tlf_nvfp4_dequantize_args *args);

typedef struct tlf_nvfp4_repack_args {
    size_t struct_size;
    tlf_exec exec;
    tlf_nvfp4 x;
    tlf_nvfp4 out;
} tlf_nvfp4_repack_args;
TLF_API tlf_status tlf_nvfp4_repack(const tlf_nvfp4_repack_args *args);
typedef struct tlf_bsr tlf_bsr;

typedef struct tlf_bsr_create_args {
    size_t struct_size;
    tlf_exec exec;
    int64_t rows;
    int64_t cols;
    tlf_tensor row_offsets;
    tlf_tensor col_indices;
    tlf_tensor values;
    int32_t no_merge;
    int32_t typical_n;
} tlf_bsr_create_args;
TLF_API tlf_status tlf_bsr_create(const tlf_bsr_create_args *args, tlf_bsr **plan);
TLF_API void tlf_bsr_destroy(tlf_bsr *plan);

typedef struct tlf_bsr_info {
    size_t struct_size;
    int64_t rows;
    int64_t cols;
    int64_t block_height;
    int64_t block_width;
    int64_t blocks;
    int64_t bytes;
    int32_t dtype;
    int32_t merged;
} tlf_bsr_info;
TLF_API tlf_status tlf_bsr_describe(const tlf_bsr *plan, tlf_bsr_info *info);

typedef struct tlf_bsr_update_args {
    size_t struct_size;
    tlf_exec exec;
    tlf_bsr *plan;
    tlf_tensor values;
} tlf_bsr_update_args;
TLF_API tlf_status tlf_bsr_update(const tlf_bsr_update_args *args);

typedef struct tlf_bsr_matmul_args {
    size_t struct_size;
    tlf_exec exec;
    const tlf_bsr *a;
    tlf_tensor b;
    tlf_tensor out;
} tlf_bsr_matmul_args;
TLF_API tlf_status tlf_bsr_matmul_query(const tlf_bsr_matmul_args *args, tlf_call_info *info);
TLF_API tlf_status tlf_bsr_matmul(const tlf_bsr_matmul_args *args);
typedef struct tlf_bsr_product tlf_bsr_product;

typedef struct tlf_bsr_product_create_args {
    size_t struct_size;
    tlf_exec exec;
    tlf_bsr *a;
    tlf_bsr *b;
} tlf_bsr_product_create_args;
TLF_API tlf_status tlf_bsr_product_create(const tlf_bsr_product_create_args *args,
                                          tlf_bsr_product **product);
TLF_API void tlf_bsr_product_destroy(tlf_bsr_product *product);

typedef struct tlf_bsr_product_matmul_args {
    size_t struct_size;
    tlf_exec exec;
    const tlf_bsr_product *product;
    tlf_tensor out;
} tlf_bsr_product_matmul_args;
TLF_API tlf_status tlf_bsr_product_matmul_query(const tlf_bsr_product_matmul_args *args,
                                                tlf_call_info *info);
TLF_API tlf_status tlf_bsr_product_matmul(const tlf_bsr_product_matmul_args *args);
typedef enum tlf_tuning_use { TLF_UNTUNED = 0, TLF_TUNED = 1, TLF_TUNING_STALE = 2 } tlf_tuning_use;
TLF_API tlf_status tlf_tuning_load(const char *path);
TLF_API tlf_status tlf_tuning_load_text(const char *text, size_t bytes);

#ifdef __cplusplus
}
#endif
#endif
