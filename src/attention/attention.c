/* The public entry points of attention. */
#include "attention/plan.h"
#include "attention/validate.h"

typedef struct prepared {
    tlf_call call;
    tlf_attention_args args;
    tlf_attention_problem problem;
    tlf_attention_plan plan; /* on a GPU only */
} prepared;

static tlf_status validate(void *state, const void *args) {
    prepared *p = state;
    tlf_tensor_list tensors;
    TLF_TRY(tlf_read_args(args, TLF_SIZE_THROUGH(tlf_attention_args, max_seqlen_k), &p->args,
                          sizeof p->args));
    TLF_TRY(tlf_attention_validate(&p->args, &p->problem, &tensors));
    TLF_TRY(tlf_call_resolve(&p->args.exec, &tlf_attention_variants, &p->call));
    p->call.tensors = tensors;
    /* A packed out can have rows and yet no sequence. */
    p->call.empty =
        !tlf_elements(&p->problem.out) || (!p->problem.batch.size && !p->problem.zeroes_rows);
    return TLF_OK;
}

static tlf_status plan(void *state, tlf_choice request) {
    prepared *p = state;
    TLF_TRY(tlf_attention_plan_for(&p->problem, &p->call, request, &p->plan));
    p->call.choice = p->plan.choice;
    p->call.workspace_bytes = p->plan.workspace_bytes;
    return TLF_OK;
}

static void write_key(const void *state, tlf_key *key) {
    const tlf_attention_problem *p = &((const prepared *)state)->problem;
    const tlf_batch *b = &p->batch;
    tlf_key_add(key, "batch", b->size);
    tlf_key_add(key, "queries", b->max_queries);
    tlf_key_add(key, "keys", b->max_keys);
    tlf_key_add(key, "heads", p->heads);
    tlf_key_add(key, "kv_heads", p->kv_heads);
    tlf_key_add(key, "dim", p->dim);
    tlf_key_add(key, "bf16", p->q.dtype == TLF_BF16);
    tlf_key_add(key, "causal", b->right == 0);
    tlf_key_add(key, "behind", b->left == TLF_OPEN_SIDE ? 0 : b->left + 1);
    tlf_key_add(key, "ahead", b->right == TLF_OPEN_SIDE ? 0 : b->right);
    tlf_key_add(key, "top_left", b->top_left != 0);
    tlf_key_add(key, "q_tokens", b->cu_seqlens_q ? b->q_tokens : 0);
    tlf_key_add(key, "lengths", b->kv_lengths || b->cu_seqlens_k);
    tlf_key_add(key, "page", b->page_size);
    tlf_key_add(key, "mask", tlf_present(&p->mask));
    tlf_key_add(key, "softcap", p->softcap > 0);
    tlf_key_add(key, "sinks", tlf_present(&p->sinks));
    tlf_key_add(key, "v_dim", p->v_dim == p->dim ? 0 : p->v_dim);
    tlf_key_add(key, "query_block", p->key_blocks.queries);
    tlf_key_add(key, "key_block", p->key_blocks.keys);
    tlf_key_add(key, "listed", p->key_blocks.most);
    tlf_key_add(key, "fp8", (p->k.dtype == TLF_E4M3) + (p->q.dtype == TLF_E4M3));
    tlf_key_add(key, "latent", p->latent && p->dim > 256);
}

static tlf_status compute(const void *state) {
    const prepared *p = state;
    return tlf_attention_cpu(&p->problem, &p->call);
}

static tlf_status launch(const void *state, const tlf_cuda_scope *scope) {
    const prepared *p = state;
    return tlf_attention_launch(&p->problem, &p->plan, scope, p->call.exec.workspace);
}

static const tlf_steps steps = {"attention", validate, plan, write_key, compute, launch};

tlf_status tlf_attention_query(const tlf_attention_args *args, tlf_call_info *info) {
    prepared p;
    return tlf_call_query(&steps, args, &p.call, info);
}

tlf_status tlf_attention(const tlf_attention_args *args) {
    prepared p;
    return tlf_call_run(&steps, args, &p.call);
}
