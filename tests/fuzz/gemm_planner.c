/* Plans GEMMs and layers of experts for a made-up GPU, with any format, variant and choices, and
 * with a damaged field now and then. */
#include "planning.h"
#include "support/layers.h"

/* Only fields that say nothing of where memory ends, so that what is accepted stays in bounds. */
static void damage(call *c) {
    bool layer = c->entry == MATRIX_MOE;
    tlf_gemm_args *g = &c->matrix_gemm;
    tlf_moe_args *m = &c->matrix_moe;
    tlf_matrix *w = edited(!layer ? &g->b : one_in(2) ? &m->up : &m->down);
    int32_t *narrow[] = {&w->format,
                         &w->layout,
                         &w->block,
                         &w->scale_dtype,
                         &w->has_zeros,
                         &w->data.ndim,
                         layer ? &m->precision : &g->precision,
                         layer ? &m->activation.activation : &g->gate.activation};
    int64_t *wide[] = {&w->rows, &w->k, layer ? &m->first_expert : &g->out.shape[0],
                       layer ? &m->total_experts : &g->out.shape[1]};
    int64_t value = any_number();
    if (one_in(2))
        *narrow[between(0, TLF_COUNT(narrow) - 1)] = (int32_t)value;
    else
        *wide[between(0, TLF_COUNT(wide) - 1)] = value;
}

static void add_batch(tlf_gemm_args *g) {
    int64_t batch = up_to(64), m = g->a.shape[0];
    g->a = TENSOR(g->a.dtype, batch, m, g->a.shape[1]);
    g->a_scale = (tlf_tensor){0};
    g->out = TENSOR(g->out.dtype, batch, m, g->out.shape[1]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    static const char *const keys[] = {"splits", "cluster", "stages", "band",
                                       "queue",  "tokens",  NULL};
    begin_planning(data, bytes);
    tlf_dtype dtype = between(TLF_F16, TLF_BF16);
    bool layer = one_in(2), forced = one_in(2), damaged = one_in(4);
    call c = (layer ? random_experts : random_layer)(dtype);
    if (!layer && !c.matrix_gemm.ends.dtype && one_in(4))
        add_batch(&c.matrix_gemm);
    c.exec.variant = forced ? draw_variant(TLF_OP_GEMM, keys) : NULL;
    if (damaged)
        damage(&c);
    tlf_status status = run_as_queried(&c, layer ? &c.matrix_moe.out : &c.matrix_gemm.out);
    CHECK(status == TLF_OK || (status == TLF_UNSUPPORTED && (forced || damaged)) ||
          (status == TLF_INVALID_ARGUMENT && damaged));
    CHECK(recorded.count <= (layer ? 7 : 2));
    return 0;
}
