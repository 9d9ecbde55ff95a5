/* The public entry points of block-sparse times block-sparse. */
#include "bsr/cpu.h"
#include "bsr/launch.h"
#include "bsr/product.h"
#include "bsr/validate.h"

tlf_status tlf_bsr_product_create(const tlf_bsr_product_create_args *given,
                                  tlf_bsr_product **product) {
    tlf_bsr_product_create_args args;
    TLF_TRY(
        tlf_read_args(given, TLF_SIZE_THROUGH(tlf_bsr_product_create_args, b), &args, sizeof args));
    if (!product)
        return TLF_INVALID("product is NULL; expected where to put the new plan");
    tlf_call call;
    TLF_TRY(tlf_bsr_check_product_create(&args, &call));
    tlf_bsr_product *p = tlf_bsr_array(1, sizeof *p);
    if (!p)
        return TLF_OUT_OF_MEMORY;
    tlf_status status = tlf_bsr_product_build(&args, &call, p);
    if (status == TLF_OK)
        *product = p;
    else
        tlf_bsr_product_destroy(p);
    return status;
}

typedef struct prepared {
    tlf_call call;
    tlf_bsr_product_matmul_args args;
    tlf_bsr_dense out;
} prepared;

static tlf_status validate(void *state, const void *args) {
    prepared *p = state;
    TLF_TRY(tlf_read_args(args, TLF_SIZE_THROUGH(tlf_bsr_product_matmul_args, out), &p->args,
                          sizeof p->args));
    TLF_TRY(tlf_bsr_check_product_matmul(&p->args, &p->out, &p->call));
    p->call.tensors = TLF_TENSORS(1, {"out", &p->args.out});
    p->call.empty = !tlf_elements(&p->args.out);
    return TLF_OK;
}

static tlf_status compute(const void *state) {
    const prepared *p = state;
    return tlf_bsr_cpu_product(p->args.product, &p->out, p->call.isa, p->call.exec.threads);
}

static tlf_status launch(const void *state, const tlf_cuda_scope *scope) {
    const prepared *p = state;
    return tlf_bsr_launch_product(p->args.product, &p->out, scope, p->call.exec.workspace);
}

/* The product was planned when it was made. */
static const tlf_steps steps = {"bsr_matmul", validate, NULL, NULL, compute, launch};

tlf_status tlf_bsr_product_matmul_query(const tlf_bsr_product_matmul_args *args,
                                        tlf_call_info *info) {
    prepared p;
    return tlf_call_query(&steps, args, &p.call, info);
}

tlf_status tlf_bsr_product_matmul(const tlf_bsr_product_matmul_args *args) {
    prepared p;
    return tlf_call_run(&steps, args, &p.call);
}
