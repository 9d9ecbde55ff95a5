/* Causal attention on the CPU. For a GPU, pass device pointers and set exec.backend to TLF_CUDA.
 *
 *     cc examples/attention.c -ltilefish -o attention
 */
#include <stdio.h>
#include <stdlib.h>
#include <tilefish.h>

enum { TOKENS = 2, DIM = 64, BF16_ONE = 0x3F80, BF16_TWO = 0x4000, BF16_THREE = 0x4040 };

int main(void) {
    static _Alignas(16) uint16_t q[TOKENS][DIM], k[TOKENS][DIM], v[TOKENS][DIM], out[TOKENS][DIM];
    for (int d = 0; d < DIM; d++) {
        v[0][d] = BF16_ONE;
        v[1][d] = BF16_THREE;
    }

    const int64_t shape[] = {1, TOKENS, 1, DIM}; /* batch, seq, heads, dim */
    tlf_attention_args args = {
        .struct_size = sizeof args,
        .q = tlf_contiguous(q, TLF_BF16, 4, shape),
        .k = tlf_contiguous(k, TLF_BF16, 4, shape),
        .v = tlf_contiguous(v, TLF_BF16, 4, shape),
        .out = tlf_contiguous(out, TLF_BF16, 4, shape),
        .causal = 1,
    };
    tlf_call_info info = {.struct_size = sizeof info};
    tlf_status status = tlf_attention_query(&args, &info);
    if (status == TLF_OK) {
        args.exec.workspace = malloc(info.workspace_bytes);
        args.exec.workspace_bytes = info.workspace_bytes;
        status = tlf_attention(&args);
        free(args.exec.workspace);
    }
    if (status != TLF_OK) {
        fprintf(stderr, "%s: %s\n", tlf_status_name(status), tlf_last_error());
        return 1;
    }

    /* All logits are equal, so each token gets the mean of the values that it sees. */
    int wrong = 0;
    for (int d = 0; d < DIM; d++)
        wrong += out[0][d] != BF16_ONE || out[1][d] != BF16_TWO;
    printf("attention on %s: %s\n", info.variant, wrong ? "WRONG" : "correct");
    return wrong != 0;
}
