#include "layer/checks.h"

#include <inttypes.h>

tlf_status tlf_check_pieces(const char *name, const tlf_tensor *t) {
    if (!tlf_present(t))
        return TLF_OK;
    int64_t width = t->shape[t->ndim - 1];
    if (!width || width % 8 || width > TLF_MAX_EXTENT)
        return TLF_REFUSE("%s has a last dimension of %" PRId64
                          "; expected a multiple of 8, from 8 to 2^30",
                          name, width);
    return tlf_check_rows_aligned(name, t);
}

tlf_status tlf_check_shaped_as(const char *name, const tlf_tensor *t, unsigned types,
                               const tlf_tensor *model, const char *meaning) {
    TLF_TRY(tlf_check_optional(name, t, types, model->ndim, model->ndim));
    TLF_TRY(tlf_check_shape(name, t, model->ndim, model->shape, meaning));
    return tlf_check_pieces(name, t);
}

tlf_status tlf_check_together(const char *name, const tlf_tensor *t, const char *other_name,
                              const tlf_tensor *other) {
    if (tlf_present(t) == tlf_present(other))
        return TLF_OK;
    return TLF_INVALID("%s is absent, but %s is given; expected both or neither",
                       tlf_present(t) ? other_name : name, tlf_present(t) ? name : other_name);
}

tlf_status tlf_read_rms(const char *name, const tlf_tensor *weight, int64_t width, float eps,
                        float weight_offset, tlf_rms *rms) {
    TLF_TRY(tlf_check_shaped_as(name, weight, TLF_TYPES_FLOAT,
                                &(tlf_tensor){.ndim = 1, .shape = {width}},
                                "[the values that are normalised together]"));
    if (!isfinite(eps) || eps < 0)
        return TLF_INVALID("eps is %g; expected a finite number, 0 or more", eps);
    if (!isfinite(weight_offset))
        return TLF_INVALID("weight_offset is %g; expected a finite number", weight_offset);
    *rms = (tlf_rms){weight->data, weight->dtype, eps, weight_offset, 1 / (float)width};
    return TLF_OK;
}

const tlf_tensor *tlf_unless_same(const tlf_tensor *input, const tlf_tensor *output) {
    static const tlf_tensor absent;
    bool same = tlf_present(input) && input->data == output->data &&
                input->dtype == output->dtype && input->ndim == output->ndim;
    for (int i = 0; same && i < input->ndim; i++)
        same = input->shape[i] == output->shape[i] &&
               (input->shape[i] == 1 || input->strides[i] == output->strides[i]);
    return same ? &absent : input;
}
