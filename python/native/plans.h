/* Block-sparse plans, which Python holds as capsules. */
#ifndef TILEFISH_PYTHON_PLANS_H
#define TILEFISH_PYTHON_PLANS_H

#include "fields.h"

/* For a pointer to a tlf_bsr, and to a tlf_bsr_product. A schema has no objects, so there each
 * matrix is a number, which tilefish._ops turns back into a capsule. */
extern const kind matrix_plan_kind, product_plan_kind;

/* Those that make and describe plans. */
extern PyMethodDef plan_functions[];

#endif
