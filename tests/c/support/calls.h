/* One form for every entry point, so that a rule which they share is tested once on all. */
#ifndef TESTS_CALLS_H
#define TESTS_CALLS_H

#include "support/arena.h"

typedef enum entry {
    ATTENTION,
    MERGE,
    GEMM,
    QUANTIZE,
    DEQUANTIZE,
    REPACK,
    BSR_CREATE,
    BSR_UPDATE,
    BSR_MATMUL,
    NORM,
    APPEND,
    ENTRIES,

    /* These take matrices by pointer. */
    MATRIX_GEMM = ENTRIES,
    MATRIX_QUANTIZE,
    MATRIX_DEQUANTIZE,
    MATRIX_REPACK,
    MATRIX_MOE,
    ALL_ENTRIES
} entry;

typedef struct call {
    entry entry;
    union {
        struct {
            size_t struct_size;
            tlf_exec exec;
        };
        tlf_attention_args attention;
        tlf_attention_merge_args merge;
        tlf_nvfp4_gemm_args gemm;
        tlf_nvfp4_quantize_args quantize;
        tlf_nvfp4_dequantize_args dequantize;
        tlf_nvfp4_repack_args repack;
        tlf_bsr_create_args create;
        tlf_bsr_update_args update;
        tlf_bsr_matmul_args matmul;
        tlf_add_rms_norm_args norm;
        tlf_kv_append_args append;
        tlf_gemm_args matrix_gemm;
        tlf_quantize_args matrix_quantize;
        tlf_dequantize_args matrix_dequantize;
        tlf_repack_args matrix_repack;
        tlf_moe_args matrix_moe;
        uint8_t bytes[4096]; /* leaves room for a later release's fields */
    };
} call;

const char *name_of(entry entry);
bool has_query(entry entry);

/* A zeroed call with its size, on the arena's back end. */
call blank_call(entry entry);

/* Both take any pointer, so that NULL can be tested. A plan made here lasts until destroy_plans().
 */
tlf_status submit_args(entry entry, const void *args);
tlf_status query_args(entry entry, const void *args, tlf_call_info *info);

tlf_status submit(const call *c);
tlf_bsr *last_plan(void);
void destroy_plans(void);

/* Asks the call's query, if it has one, and gives it a workspace of exactly that size. */
tlf_status provide_workspace(call *c, tlf_call_info *info);

/* The call and its query both give `status` and `text`, and a refusal writes nothing. */
void check_outcome(place at, const call *c, tlf_status status, const char *text);

/* These run their last arguments, which edit `c`: a fresh copy of the local variable `good`. */
#define OUTCOME(status, text, ...)                                                                 \
    do {                                                                                           \
        call c = good;                                                                             \
        __VA_ARGS__;                                                                               \
        check_outcome(HERE, &c, (status), (text));                                                 \
    } while (0)
#define INVALID(text, ...) OUTCOME(TLF_INVALID_ARGUMENT, text, __VA_ARGS__)
#define UNSUPPORTED(text, ...) OUTCOME(TLF_UNSUPPORTED, text, __VA_ARGS__)
#define ACCEPTED(...) OUTCOME(TLF_OK, "", __VA_ARGS__)

#endif
