/* Making a tlf_bsr_product. */
#ifndef TLF_BSR_PRODUCT_H
#define TLF_BSR_PRODUCT_H

#include "bsr/problem.h"

/* Plans a zeroed product. After a failure it still needs tlf_bsr_product_destroy(). */
tlf_status tlf_bsr_product_build(const tlf_bsr_product_create_args *args, const tlf_call *call,
                                 tlf_bsr_product *product);

#endif
