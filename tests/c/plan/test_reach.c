/* No variant is dead: each is the planner's own choice for some problem. The GEMM's come so close
 * to each other that a new fit may leave one out, so they need only be weighed. */
#include "core/planner.h"
#include "core/tensor.h"
#include "plan/recorder.h"
#include "support/layers.h"
#include "support/problems.h"

#include <math.h>

enum { MAX_TRIALS = 200000, MAX_VARIANTS = 256 };

/* The variants of an operator that no query has named yet. */
typedef struct unseen {
    const char *names[MAX_VARIANTS];
    int count;
} unseen;

static unseen *unweighed;

static void strike(unseen *u, const char *name) {
    for (int i = 0; i < u->count; i++)
        if (!strcmp(u->names[i], name))
            u->names[i] = u->names[--u->count];
}

__typeof__(tlf_offer) __real_tlf_offer;

void __wrap_tlf_offer(tlf_search *search, tlf_choice choice, double cost) {
    CHECK(cost >= 0 && cost < INFINITY);
    if (unweighed)
        strike(unweighed, choice.variant->name);
    __real_tlf_offer(search, choice, cost);
}

static unseen gpu_variants(tlf_operator op) {
    unseen u = {0};
    make_up_gpu();
    for (int i = 0; i < tlf_variant_count(op); i++) {
        tlf_variant_info v = {.struct_size = sizeof v};
        SUCCEEDS(tlf_variant_get(op, i, 0, &v));
        CHECK(u.count < MAX_VARIANTS);
        if (v.backend == TLF_CUDA && v.available)
            u.names[u.count++] = v.name;
    }
    CHECK(u.count > 0);
    return u;
}

/* With nothing to multiply, a variant can win however slow its main loop is. */
static bool has_work(const call *c) {
    if (c->entry == ATTENTION)
        return tlf_elements(&c->attention.out) && tlf_elements(&c->attention.k);
    if (c->entry == MATRIX_GEMM)
        return tlf_elements(&c->matrix_gemm.out);
    return tlf_elements(&c->matmul.out) && tlf_elements(&c->matmul.b);
}

static void check_reach(tlf_operator op, call (*draw)(tlf_dtype dtype)) {
    static unseen u;
    u = gpu_variants(op);
    unweighed = op == TLF_OP_GEMM ? &u : NULL;
    for (int trial = 0; trial < MAX_TRIALS && u.count; trial++) {
        destroy_plans();
        start_on(TLF_CUDA);
        (trial % 2 ? make_up_portable_gpu : make_up_gpu)();
        call c = draw(TLF_F16);
        if (!has_work(&c))
            continue;
        tlf_call_info info;
        SUCCEEDS(provide_workspace(&c, &info));
        info.variant[strcspn(info.variant, ",")] = 0;
        strike(&u, info.variant);
    }
    if (u.count)
        fail_at(HERE, "the planner never %s %s", unweighed ? "weighed" : "chose", u.names[0]);
}

static call random_sparse(tlf_dtype dtype) {
    call create = random_create(dtype);
    recorded.count = 0;
    SUCCEEDS(submit(&create));
    return random_matmul(last_plan());
}

TEST(attention) {
    check_reach(TLF_OP_ATTENTION, random_attention);
}

TEST(gemm) {
    check_reach(TLF_OP_GEMM, random_layer);
}

TEST(block_sparse) {
    check_reach(TLF_OP_BSR_MATMUL, random_sparse);
}

RUN(CASE(attention), CASE(gemm), CASE(block_sparse))
