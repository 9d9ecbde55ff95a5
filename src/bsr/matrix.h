/* Making a tlf_bsr. */
#ifndef TLF_BSR_MATRIX_H
#define TLF_BSR_MATRIX_H

#include "bsr/problem.h"

/* Plans and fills a zeroed matrix. After a failure it still needs tlf_bsr_destroy(). */
tlf_status tlf_bsr_build(const tlf_bsr_create_args *args, const tlf_call *call, tlf_bsr *a);

/* Adds an owner, whom tlf_bsr_destroy() takes away. */
tlf_bsr *tlf_bsr_retain(tlf_bsr *a);

/* The pass that replaces the stored values. */
tlf_bsr_gather tlf_bsr_gather_of(const tlf_bsr *a, const tlf_tensor *values);

#endif
