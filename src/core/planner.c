#include "core/planner.h"

#include "core/tensor.h"

#include <math.h>
#include <string.h>

enum { REMEMBERED = 64 };

/* All that a pick depends on. */
typedef struct question {
    tlf_status (*price)(tlf_search *search, const tlf_variant *variant);
    tlf_gpu gpu;
    int32_t dtype;
    unsigned needs;
    unsigned char shape[TLF_MAX_SHAPE_BYTES];
} question;

typedef struct answer {
    uint64_t question[sizeof(question) / 8];
    tlf_choice best;
    double cost;
} answer;

void tlf_offer(tlf_search *s, tlf_choice choice, double cost) {
    if (cost < s->cost) {
        s->cost = cost;
        s->best = choice;
    }
}

static tlf_status price_requested(tlf_search *s) {
    const tlf_variant *v = s->request.variant;
    if (s->needs & ~v->features)
        return TLF_REFUSE("variant %s does not serve %s", v->name,
                          s->variants->features[__builtin_ctz(s->needs & ~v->features)]);
    if (!(v->types & TLF_TYPE(s->dtype)))
        return TLF_REFUSE("variant %s does not serve %s", v->name, tlf_dtype_name(s->dtype));
    TLF_TRY(tlf_check_choices(s->request, v->choices));
    return s->price(s, v);
}

static tlf_status price_all(tlf_search *s) {
    for (tlf_family_id family = s->gpu->family;; family = tlf_families[family].fallback) {
        const tlf_variant_table *table = s->variants->families[family];
        for (int i = 0; table && i < table->count; i++) {
            const tlf_variant *v = &table->rows[i];
            if (!(s->needs & ~v->features) && v->types & TLF_TYPE(s->dtype))
                TLF_TRY(s->price(s, v));
        }
        if (s->best.variant || family == TLF_PORTABLE)
            return TLF_OK;
    }
}

static tlf_status recall(tlf_search *s) {
    static _Thread_local answer answers[REMEMBERED];
    question q = {s->price, *s->gpu, s->dtype, s->needs, {0}};
    uint64_t words[sizeof q / 8], hash = 0;
    memcpy(q.shape, s->shape, s->shape_bytes);
    memcpy(words, &q, sizeof q);
    for (int i = 0; i < TLF_COUNT(words); i++)
        hash = (hash + words[i]) * 0x9e3779b97f4a7c15;
    answer *a = &answers[hash / (UINT64_MAX / REMEMBERED + 1)];
    if (memcmp(a->question, words, sizeof words) != 0) {
        TLF_TRY(price_all(s));
        memcpy(a->question, words, sizeof words);
        a->best = s->best;
        a->cost = s->cost;
    }
    tlf_offer(s, a->best, a->cost);
    return TLF_OK;
}

tlf_status tlf_pick(tlf_search *s) {
    s->best = (tlf_choice){0};
    s->cost = INFINITY;
    if (s->request.variant)
        return price_requested(s);
    return s->shape_bytes && s->shape_bytes <= TLF_MAX_SHAPE_BYTES ? recall(s) : price_all(s);
}
