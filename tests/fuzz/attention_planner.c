/* Plans attention for a made-up GPU, at sizes up to the limits and past them, with any options,
 * variant and choices, and with a damaged field now and then. Whatever the kernels are pointed to
 * in the workspace lies in it, in order. */
#include "attention/params.h"
#include "core/tensor.h"
#include "planning.h"
#include "support/problems.h"

static tlf_exec *given;
static int64_t list_entries;

/* Takes its bits from a budget, so that the tensors can be addressed. */
static int64_t draw_size(int *bits) {
    int64_t size = up_to(((int64_t)1 << tlf_clamp(*bits, 0, 30)) + 1);
    *bits -= 63 - __builtin_clzll((uint64_t)size);
    return one_in(40) ? 0 : size;
}

static int64_t all_or_one(int64_t size) {
    return one_in(2) ? size : 1;
}

/* What vary_attention() leaves out: any page size, uneven sequences, and whole masks and lists. */
static void elaborate(tlf_attention_args *a, int64_t batch, int64_t queries, int64_t keys) {
    int64_t heads = a->q.shape[a->q.ndim - 2], kv_heads = a->k.shape[a->k.ndim - 2];
    if (tlf_present(&a->block_table)) {
        a->k.shape[1] = a->v.shape[1] = between(1, a->k.shape[1]);
        keys = a->block_table.shape[1] * a->k.shape[1];
    }
    if (tlf_present(&a->cu_seqlens_q)) {
        a->q.shape[0] = a->out.shape[0] = a->lse.shape[1] -= between(0, a->q.shape[0]);
        a->zero_unused_rows = one_in(2);
        queries = a->max_seqlen_q ? a->max_seqlen_q : a->q.shape[0];
    }
    double rows = (batch + 1.0) * (heads + 1.0) * (queries + 1.0);
    if (tlf_present(&a->mask) && rows * (keys + 1.0) < 0x1p44)
        a->mask = TENSOR(one_in(2) ? TLF_F32 : TLF_BOOL, all_or_one(batch), all_or_one(heads),
                         all_or_one(queries), all_or_one(keys));
    if (a->key_block && rows < 0x1p40) {
        int64_t shape[] = {all_or_one(batch), all_or_one(one_in(2) ? heads : kv_heads),
                           all_or_one(tlf_ceil_div(queries, a->query_block)), up_to(256) - 1};
        a->key_block_indices = tensor_of(TLF_I32, 4, shape);
        a->key_block_counts = tensor_of(TLF_I32, 3, shape);
    }
    if (one_in(4))
        a->lse = (tlf_tensor){0};
}

/* Only fields that say nothing of where memory ends, so that what is accepted stays in bounds. */
static void damage(tlf_attention_args *a) {
    int64_t *fields[] = {&a->window_left,
                         &a->window_right,
                         &a->max_seqlen_q,
                         &a->max_seqlen_k,
                         &a->key_block_indices.shape[3],
                         &a->mask.shape[2]};
    a->key_block_indices.strides[3] = a->mask.strides[2] = 0;
    *fields[between(0, TLF_COUNT(fields) - 1)] = one_in(8) ? INT64_MAX : any_number();
}

static void check_workspace(const tlf_kernel *kernel, const void *params) {
    const tlf_attention_params *p = params;
    if (!strcmp(kernel->name, "attention_lists")) {
        const tlf_key_blocks *k = &((const tlf_lists_params *)params)->key_blocks;
        int64_t keys = tlf_min(p->batch.max_keys, k->keys ? (int64_t)k->most * k->keys : INT32_MAX);
        list_entries =
            1 + recorded.launches[0].grid.blocks * (1 + tlf_ceil_div(keys, p->block_keys.value));
    }
    bool joins_splits = !p->balanced && (int)p->splits.value > p->cluster;
    int64_t rows = joins_splits ? (int64_t)p->units * p->slot_rows : 0, batch = p->batch.size;
    const struct {
        const void *start;
        int64_t bytes;
    } parts[] = {
        {p->work, p->work || p->draws ? sizeof *p->work : 0},
        {p->cuts, p->cuts ? 8 * batch : 0},
        {p->whole_ends, p->cuts ? 4 * batch : 0},
        {p->whole_sequences, p->cuts ? 4 * batch : 0},
        {p->lists, 4 * list_entries},
        {p->partials, 4 * rows * p->v_dim},
        {p->partial_lses, p->partials ? (p->partial_lses - p->partials) / p->v_dim * 4 : 0}};
    uintptr_t free = (uintptr_t)given->workspace, end = free ? free + given->workspace_bytes : 0;
    for (int i = 0; i < TLF_COUNT(parts); i++) {
        if (!parts[i].bytes)
            continue;
        CHECK((uintptr_t)parts[i].start >= free);
        free = (uintptr_t)parts[i].start + (uintptr_t)parts[i].bytes;
        CHECK(free <= end);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    static const char *const choices[] = {"splits", "queue", "balance", NULL};
    begin_planning(data, bytes);
    bool huge = one_in(2), forced = one_in(2), damaged = one_in(4);
    int bits = huge ? 34 : 20;
    int64_t batch = draw_size(&bits), kv_heads = draw_size(&bits);
    int key_bits = bits;
    int64_t group = draw_size(&bits), queries = draw_size(&bits), keys = draw_size(&key_bits);
    call c = attention_call(between(TLF_F16, TLF_BF16), batch, queries, keys, kv_heads * group,
                            kv_heads, 8 * up_to(64));
    note("batch %ld, %ld x %ld, heads %ld x %ld", batch, queries, keys, kv_heads, group);
    vary_attention(&c.attention);
    elaborate(&c.attention, batch, queries, keys);
    c.exec.variant = forced ? draw_variant(TLF_OP_ATTENTION, choices) : NULL;
    if (damaged)
        damage(&c.attention);

    given = &c.exec;
    list_entries = 0;
    watcher = check_workspace;
    tlf_status status = run_as_queried(&c, &c.attention.out);
    if (status == TLF_UNSUPPORTED && !forced && !damaged)
        CHECK(strstr(tlf_last_error(), "the limit is 2^30") || strstr(tlf_last_error(), "2^40") ||
              strstr(tlf_last_error(), "q is e4m3"));
    if (status == TLF_INVALID_ARGUMENT && !damaged)
        FAILS(status, status, "overflow the address space");
    CHECK(recorded.count <= 4);
    return 0;
}
