#include "core/overlap.h"

/* Views that take longer than this to tell apart are taken to overlap. */
enum { MAX_STEPS = 1 << 12 };

/* Two views share a byte if their strides, each times an index within its size, can add up to the
 * distance from one's first byte to the other's last. An element's bytes count as a dimension. */
typedef struct sum {
    int count, steps;
    struct term {
        int64_t stride, most;
    } terms[2 * TLF_MAX_DIMS + 1]; /* by falling stride */
} sum;

static void add_term(sum *s, int64_t stride, int64_t most) {
    int at = 0;
    while (at < s->count && s->terms[at].stride > stride)
        at++;
    if (at == s->count || s->terms[at].stride != stride) {
        for (int i = s->count++; i > at; i--)
            s->terms[i] = s->terms[i - 1];
        s->terms[at] = (struct term){stride, 0};
    }
    s->terms[at].most += most;
}

static void add_view(sum *s, const tlf_tensor *t) {
    int bytes = tlf_dtype_bytes(t->dtype);
    add_term(s, 1, bytes - 1);
    for (int i = 0; i < t->ndim; i++)
        if (t->shape[i] > 1 && t->strides[i] * bytes != 0)
            add_term(s, t->strides[i] * bytes, t->shape[i] - 1);
}

/* NOLINTNEXTLINE(misc-no-recursion): once for each term */
static bool reaches(sum *s, int first, int64_t distance) {
    if (first == s->count)
        return distance == 0;
    int64_t rest = 0, stride = s->terms[first].stride;
    for (int i = first + 1; i < s->count; i++)
        rest += s->terms[i].stride * s->terms[i].most;
    for (int64_t index = tlf_min(s->terms[first].most, distance / stride);
         index >= 0 && distance - index * stride <= rest; index--)
        if (++s->steps > MAX_STEPS || reaches(s, first + 1, distance - index * stride))
            return true;
    return false;
}

static bool views_meet(const tlf_tensor *a, const tlf_tensor *b) {
    uintptr_t a_first = (uintptr_t)a->data, a_span = (uintptr_t)tlf_span_bytes(a);
    uintptr_t b_first = (uintptr_t)b->data, b_span = (uintptr_t)tlf_span_bytes(b);
    if (!a_span || !b_span || a_first >= b_first + b_span || b_first >= a_first + a_span)
        return false;
    sum s = {0};
    add_view(&s, a);
    add_view(&s, b);
    return reaches(&s, 0, (int64_t)(b_first + b_span - 1 - a_first));
}

bool tlf_meets(const tlf_tensor *t, const void *start, size_t bytes) {
    return views_meet(t, &(tlf_tensor){(void *)start, TLF_U8, 1, {(int64_t)bytes}, {1}});
}

/* False when each stride clears all that the smaller strides can reach. */
static bool may_overlap_itself(const tlf_tensor *t) {
    for (int i = 0; i < t->ndim; i++) {
        int64_t reach = 0;
        for (int j = 0; j < t->ndim; j++)
            if (j != i && t->strides[j] <= t->strides[i])
                reach += (t->shape[j] - 1) * t->strides[j];
        if (t->shape[i] > 1 && t->strides[i] <= reach)
            return true;
    }
    return false;
}

tlf_status tlf_check_overlap(const tlf_tensor_list *list) {
    const tlf_named_tensor *tensors = list->named;
    for (int i = 0; i < list->outputs; i++) {
        const tlf_tensor *out = tensors[i].tensor;
        if (!tlf_elements(out))
            continue;
        if (may_overlap_itself(out))
            return TLF_INVALID("%s overlaps itself: its shape is %s and its strides are %s",
                               tensors[i].name, tlf_list_text(out->shape, out->ndim).chars,
                               tlf_list_text(out->strides, out->ndim).chars);
        for (int j = i + 1; j < list->count; j++)
            if (tlf_present(tensors[j].tensor) && views_meet(out, tensors[j].tensor))
                return TLF_INVALID("%s (at %p) overlaps %s (at %p); expected separate memory",
                                   tensors[i].name, out->data, tensors[j].name,
                                   tensors[j].tensor->data);
    }
    return TLF_OK;
}
