/* ptxas 13.0 assembles a cp.async wrongly if it has a cache policy and a uniform register in its
 * shared address: nvdisasm shows [R4+UR4], desc[UR5]. The source does not say which values ptxas
 * keeps there. per_lane() in gemm/sm90/narrow.cu is the cure. */
#include "attention/variants.h"
#include "bsr/variants.h"
#include "driver/harness.h"
#include "gemm/variants.h"

static const opcode LDGSTS = {0xfff, 0xfae}, LDGSTS_TO_UNIFORM = {0xfff, 0xdae};

TEST(no_hopper_kernel_copies_to_an_address_in_a_uniform_register) {
    const tlf_variants *all[] = {&tlf_attention_variants, &tlf_gemm_variants, &tlf_bsr_variants};
    for (int op = 0; op < TLF_COUNT(all); op++) {
        const tlf_variant_table *table = all[op]->families[TLF_FAMILY_sm90];
        for (const tlf_variant *v = table->rows; v < table->rows + table->count; v++) {
            bool has_policy = strstr(v->name, "_light") || strstr(v->name, "_narrow");
            for (int type = 0; type < __builtin_popcount(v->types); type++) {
                note("the image of %s", v->name);
                CHECK(!image_holds(v->kernels + type, LDGSTS_TO_UNIFORM));
                CHECK(!has_policy || image_holds(v->kernels + type, LDGSTS));
            }
        }
    }
}

RUN(CASE(no_hopper_kernel_copies_to_an_address_in_a_uniform_register))
