#include "gemm/sm90/pace.h"

#include "gemm/sm90/layout.h"

#include <math.h>

/* A step takes the longest of decoding, multiplying, and waiting for its bytes. */
TLF_COST(UNHIDDEN_PRODUCTS, 0.561); /* the share of the tensor cores' time that adds to decoding */
TLF_COST(PRODUCT_SLOWDOWN, 0.984);
TLF_COST(UNHIDDEN_DECODING, 0.16);
TLF_COST(L2_BYTES_PER_CYCLE, 35.7); /* for each SM, when all are busy */
TLF_COST(SM_BYTES_PER_CYCLE, 50);
TLF_COST(LATENCY_CYCLES, 1590);

/* A sum is one token by one weight row. */
TLF_COST(TILE_CYCLES, 823);
TLF_COST(STORE_CYCLES_PER_SUM, 0.043);
TLF_COST(SPLIT_CYCLES, 319);           /* for each split */
TLF_COST(SPLIT_CYCLES_PER_SUM, 0.283); /* of those that a block sends away */

tlf_gemm_pace tlf_gemm_sm90_pace(const tlf_gemm_shape *s, tlf_choice c, int width, double busy) {
    const tlf_variant *v = c.variant;
    double token_bytes = tlf_gemm_in_fp8(v) ? 1 : 2, rows = v->tile.columns;
    double sums = rows * TLF_GEMM_LOOP_WIDTH(width), products = sums * token_bytes / 32;
    double weights = rows * s->unit_bytes / TLF_UNIT_ROWS,
           tokens = width * token_bytes * TLF_UNIT_K;
    double work = fmax(v->cost + UNHIDDEN_PRODUCTS * products,
                       PRODUCT_SLOWDOWN * products + UNHIDDEN_DECODING * v->cost);
    double wait = fmax(fmax((weights + tokens) * busy / L2_BYTES_PER_CYCLE,
                            (weights + tokens) / SM_BYTES_PER_CYCLE),
                       LATENCY_CYCLES / (c.stages - 1));
    tlf_gemm_pace pace = {fmax(work, wait), TILE_CYCLES + sums * STORE_CYCLES_PER_SUM / c.splits};
    if (c.splits > 1)
        pace.fixed +=
            SPLIT_CYCLES * c.splits + sums * (c.splits - 1) / c.splits * SPLIT_CYCLES_PER_SUM;
    return pace;
}
