/* The Blackwell families run only where they are named, launch within the driver's rules, and hold
 * the FP4 instructions. */
#include "driver/harness.h"
#include "gemm/variants.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct card {
    int capability;
    tlf_family_id family, other;
} card;

static const card cards[] = {{100, TLF_FAMILY_sm100, TLF_FAMILY_sm120},
                             {103, TLF_FAMILY_sm100, TLF_FAMILY_sm120},
                             {120, TLF_FAMILY_sm120, TLF_FAMILY_sm100},
                             {121, TLF_FAMILY_sm120, TLF_FAMILY_sm100}};

static const tlf_variant *variant_of(tlf_family_id family) {
    if (tlf_gemm_variants.families[family])
        return tlf_gemm_variants.families[family]->rows;
    print_message("this nvcc is too old for the Blackwell kernels\n");
    skip();
    abort(); /* cmocka does not declare that skip() never returns */
}

/* No card gets a kernel from PTX. */
#define ON_EACH_CARD(name)                                                                         \
    static void name##_steps(const card *on);                                                      \
    static bool name##_body(const void *on) {                                                      \
        fake.compute_capability[0] = ((const card *)on)->capability;                               \
        fake.refuses_ptx = true;                                                                   \
        name##_steps(on);                                                                          \
        return true;                                                                               \
    }                                                                                              \
    TEST(name) {                                                                                   \
        for (int i = 0; i < TLF_COUNT(cards) && variant_of(cards[i].family); i++)                  \
            in_new_process(name##_body, &cards[i]);                                                \
    }                                                                                              \
    static void name##_steps(const card *on)

static call fp4_call(tlf_nvfp4_layout layout, int64_t m, int64_t k) {
    call c = gemm_call(TLF_F16, layout, m, 512, k);
    c.gemm.a = (tlf_tensor){0};
    c.gemm.a_nvfp4 = nvfp4_matrix(layout, 0, m, k);
    return c;
}

static tlf_call_info run_on(tlf_family_id family, call c) {
    tlf_call_info info;
    SUCCEEDS(provide_workspace(&c, &info));
    const char *name = tlf_families[family].name;
    CHECK(!strncmp(info.variant, name, strlen(name)));
    SUCCEEDS(run(&c));
    return info;
}

static bool is_available(tlf_family_id family) {
    tlf_variant_info v = {.struct_size = sizeof v};
    for (int i = 0; !v.name || strcmp(v.name, variant_of(family)->name) != 0; i++)
        SUCCEEDS(tlf_variant_get(TLF_OP_GEMM, i, 0, &v));
    return v.available;
}

ON_EACH_CARD(the_planner_keeps_to_the_portable_kernels) {
    CHECK(is_available(on->family) && !is_available(on->other));
    run_on(TLF_PORTABLE, fp4_call(TLF_NVFP4_BLOCKED, 256, 1024));
    for (entry e = 0; e < ALL_ENTRIES; e++) {
        call c = sample_call(e);
        SUCCEEDS(run(&c));
    }
}

ON_EACH_CARD(a_name_reaches_the_cards_own_variant) {
    call good = fp4_call(TLF_NVFP4_PLAIN, 256, 1024);
    good.exec.variant = variant_of(on->family)->name;
    run_on(on->family, good);
    UNSUPPORTED("needs a GPU of compute capability", c.exec.variant = variant_of(on->other)->name);
    UNSUPPORTED("expected an NVFP4 a", c.gemm.a_nvfp4 = (tlf_nvfp4){0},
                c.gemm.a = TENSOR(TLF_F16, 256, 1024));
    UNSUPPORTED("does not serve weights of prepack 1",
                c.gemm.b = nvfp4_matrix(TLF_NVFP4_PREPACKED_V1, 0, 512, 1024));
    const char *const refused[] = {"tokens=24", "tokens=144", "splits=2"};
    for (int i = 0; i < TLF_COUNT(refused); i++) {
        char variant[96];
        (void)snprintf(variant, sizeof variant, "%s,%s", good.exec.variant, refused[i]);
        UNSUPPORTED(refused[i], c.exec.variant = variant);
    }
}

ON_EACH_CARD(a_tuning_entry_reaches_it) {
    call c = fp4_call(TLF_NVFP4_PLAIN, 256, 1024);
    char text[1024];
    int bytes = snprintf(text, sizeof text, "tilefish-tuning 1\nFake GPU 0 | %s | %s",
                         run_on(TLF_PORTABLE, c).problem, variant_of(on->family)->name);
    SUCCEEDS(tlf_tuning_load_text(text, (size_t)bytes));
    CHECK(run_on(on->family, c).tuning == TLF_TUNED);
}

ON_EACH_CARD(the_environment_reaches_it_for_the_calls_that_it_serves) {
    setenv("TILEFISH_ARCH", tlf_families[on->family].name, 1);
    run_on(on->family, fp4_call(TLF_NVFP4_PLAIN, 256, 1024));
    run_on(TLF_PORTABLE, fp4_call(TLF_NVFP4_PREPACKED_V1, 256, 1024));
    run_on(TLF_PORTABLE, gemm_call(TLF_F16, TLF_NVFP4_PLAIN, 256, 512, 1024));
    for (int i = 0; i < 2000; i++) {
        start_on(TLF_CUDA);
        call c = random_gemm(TLF_F16);
        bool served = !c.gemm.a.dtype && c.gemm.b.layout != TLF_NVFP4_PREPACKED_V1;
        fake.capturing = true;
        run_on(served ? on->family : TLF_PORTABLE, c);
        fake.capturing = false;
    }
    CHECK(!fake.early_launches && !memory_calls());
}

ON_EACH_CARD(the_environment_rules_it_out) {
    setenv("TILEFISH_ARCH", "sm80", 1);
    call good = fp4_call(TLF_NVFP4_PLAIN, 256, 1024);
    CHECK(!is_available(on->family));
    UNSUPPORTED("TILEFISH_ARCH", c.exec.variant = variant_of(on->family)->name);
}

ON_EACH_CARD(blocked_scales_need_no_first_pass) {
    setenv("TILEFISH_ARCH", tlf_families[on->family].name, 1);
    CHECK(!run_on(on->family, fp4_call(TLF_NVFP4_BLOCKED, 256, 1024)).workspace_bytes);
    CHECK(fake.launches == 1);
    CHECK(run_on(on->family, fp4_call(TLF_NVFP4_PLAIN, 256, 1024)).workspace_bytes ==
          (256 + 512) * 1024 / 16);
    CHECK(fake.launches == 3);
}

static const opcode UTCOMMA_4X = {0xc000000000000fff, 0x80000000000005ea}, UTCCP = {0xfff, 0x9e7},
                    LDTM = {0xfff, 0x9ee}, OMMA = {0xfff, 0x47f};

static bool holds(tlf_family_id family, opcode wanted) {
    return image_holds(variant_of(family)->kernels, wanted);
}

TEST(each_image_holds_its_own_fp4_instructions) {
    CHECK(holds(TLF_FAMILY_sm100, UTCOMMA_4X) && holds(TLF_FAMILY_sm100, UTCCP) &&
          holds(TLF_FAMILY_sm100, LDTM) && !holds(TLF_FAMILY_sm100, OMMA));
    CHECK(holds(TLF_FAMILY_sm120, OMMA) && !holds(TLF_FAMILY_sm120, UTCOMMA_4X));
}

RUN(CASE(the_planner_keeps_to_the_portable_kernels), CASE(a_name_reaches_the_cards_own_variant),
    CASE(a_tuning_entry_reaches_it), CASE(the_environment_reaches_it_for_the_calls_that_it_serves),
    CASE(the_environment_rules_it_out), CASE(blocked_scales_need_no_first_pass),
    CASE(each_image_holds_its_own_fp4_instructions))
