/* What the GEMM's entry points share with its fronts and with a layer of experts. */
#ifndef TLF_GEMM_API_H
#define TLF_GEMM_API_H

#include "core/tuning.h"
#include "quant/matrix.h"

void tlf_add_format_to_key(tlf_key *key, const tlf_matrix *weights);

/* tlf_gemm and its query, for a front whose messages have their own name for `a_matrix`. */
tlf_status tlf_gemm_query_as(const tlf_gemm_args *args, tlf_matrix_labels a_labels,
                             tlf_call_info *info);
tlf_status tlf_gemm_as(const tlf_gemm_args *args, tlf_matrix_labels a_labels);

#endif
