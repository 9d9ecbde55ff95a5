/* Plans GEMMs and layers of experts for a made-up GPU, with any format, variant and choices, and
 * with a damaged field now and then. A call does as its query says, and launches nothing if it is
 * refused. The recorder checks each launch and tensor map. */
#include "input.h"
#include "plan/recorder.h"
#include "support/layers.h"

#include <stdio.h>

static const char *draw_variant(void) {
    static const char *const keys[] = {"splits", "cluster", "stages", "band", "queue", "tokens"};
    static char name[256];
    tlf_variant_info info = {.struct_size = sizeof info};
    int index = (int)between(0, tlf_variant_count(TLF_OP_GEMM) - 1);
    SUCCEEDS(tlf_variant_get(TLF_OP_GEMM, index, 0, &info));
    int used = snprintf(name, sizeof name, "%s", info.name);
    for (int i = 0; i < TLF_COUNT(keys); i++)
        if (one_in(4))
            used += snprintf(name + used, sizeof name - (size_t)used, ",%s=%d", keys[i],
                             (int)up_to(1024));
    return name;
}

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
    int64_t value = up_to(INT64_MAX / 2) * (one_in(2) ? -1 : 1) - 1;
    if (one_in(2))
        *narrow[between(0, TLF_COUNT(narrow) - 1)] = (int32_t)value;
    else
        *wide[between(0, TLF_COUNT(wide) - 1)] = value;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    draw_from(data, bytes);
    start_on(TLF_CUDA);
    (one_in(3) ? make_up_portable_gpu : make_up_gpu)();
    tlf_dtype dtype = between(TLF_F16, TLF_BF16);
    bool layer = one_in(2), forced = one_in(2), damaged = one_in(4), bare = one_in(4);
    call c = (layer ? random_experts : random_layer)(dtype);
    c.exec.variant = forced ? draw_variant() : NULL;
    if (damaged)
        damage(&c);

    tlf_call_info info;
    tlf_status promised = provide_workspace(&c, &info);
    CHECK(promised == TLF_OK || (promised == TLF_UNSUPPORTED && (forced || damaged)) ||
          (promised == TLF_INVALID_ARGUMENT && damaged));
    if (bare)
        c.exec.workspace = NULL;
    recorded.count = 0;
    tlf_status status = submit(&c);
    if (status != promised) {
        CHECK(bare && info.workspace_bytes > 0);
        FAILS(status, TLF_INVALID_ARGUMENT, "exec.workspace");
    }
    const tlf_tensor *out = layer ? &c.matrix_moe.out : &c.matrix_gemm.out;
    CHECK((recorded.count > 0) == (status == TLF_OK && out->shape[0] > 0));
    CHECK(recorded.count <= (layer ? 7 : 2));
    return 0;
}
