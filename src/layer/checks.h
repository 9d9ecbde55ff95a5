/* The checks that both steps between products make. */
#ifndef TLF_LAYER_CHECKS_H
#define TLF_LAYER_CHECKS_H

#include "core/tensor.h"
#include "layer/piece.h"

/* Refuses, as unsupported, a view whose rows are not whole pieces. It may be absent. */
tlf_status tlf_check_pieces(const char *name, const tlf_tensor *t);

/* An optional view of `model`'s shape, in whole pieces. `meaning` is as for tlf_check_shape(). */
tlf_status tlf_check_shaped_as(const char *name, const tlf_tensor *t, unsigned types,
                               const tlf_tensor *model, const char *meaning);

/* Refuses a tensor that is there without `other`, or missing beside it. */
tlf_status tlf_check_together(const char *name, const tlf_tensor *t, const char *other_name,
                              const tlf_tensor *other);

/* `weight` may be absent. */
tlf_status tlf_read_rms(const char *name, const tlf_tensor *weight, int64_t width, float eps,
                        float weight_offset, tlf_rms *rms);

/* For a check of overlap: the input, or an absent view if it is the same as the output. */
const tlf_tensor *tlf_unless_same(const tlf_tensor *input, const tlf_tensor *output);

#endif
