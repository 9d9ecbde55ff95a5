// Writes tests/c/unit/cute_values.inc from CuTe's own layouts. No build needs it. With the headers
// of PyPI's nvidia-cutlass 4.2:
//
//     c++ -std=c++17 -I CUTLASS/include -I CUDA/include -I CUDA/include/cccl cute_values.cpp
//     ./a.out >/dev/null 2>../c/unit/cute_values.inc
//
// On a host, CuTe takes shared memory's address to be 0, and says so on standard output.
#include <cute/tensor.hpp>

#include <cute/atom/copy_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm120.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

using namespace cute;
using E2m1 = cutlass::float_e2m1_t;
using Ue4m3 = cutlass::float_ue4m3_t;
constexpr auto K_MAJOR = UMMA::Major::K;

static void define(const char *name, uint64_t value) {
    fprintf(stderr, "#define CUTE_%s 0x%llxU\n", name, (unsigned long long)value);
}

// The same digest as in test_blackwell.c.
template <class Function>
static void define_table(const char *name, int rows, int columns, Function entry) {
    uint64_t digest = 0;
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < columns; column++)
            digest = ((digest ^ digest >> 32) + entry(row, column) + 1) * 0x9e3779b97f4a7c15;
    define(name, digest);
}

template <class Layout>
static uint64_t descriptor(Layout layout) {
    return UMMA::make_umma_desc<K_MAJOR>(make_tensor(make_smem_ptr((uint8_t *)0), layout));
}

template <int N>
static uint32_t instruction() {
    return UMMA::make_instr_desc_block_scaled<E2m1, E2m1, float, Ue4m3, 128, N, K_MAJOR, K_MAJOR>();
}

template <bool OF_A>
static void define_scale_cells(const char *name) {
    auto shape = make_shape(make_shape(_128{}, make_shape(_16{}, _4{})), _1{}, _1{});
    auto cells = UMMA::tmem_sf_frg<uint8_t, 16, 1, OF_A>::make(shape).layout();
    define_table(name, 4 * 128, 4,
                 [&](int row, int j) { return cells(make_coord(row, 16 * j), 0, 0); });
}

int main() {
    fprintf(stderr,
            "/* Written by tests/model/cute_values.cpp. A table is given by its digest. */\n");
    auto codes = tile_to_shape(UMMA::Layout_K_SW128_Atom<uint8_t>{}, Shape<_128, _128>{});
    define("CODES_DESCRIPTOR", descriptor(composition(codes, Shape<_128, _32>{})));
    define("SCALES_DESCRIPTOR",
           descriptor(tile_to_shape(UMMA::Layout_K_INTER_Atom<uint8_t>{}, Shape<_32, _16>{})));
    define("PRODUCT_16", instruction<16>());
    define("PRODUCT_128", instruction<128>());
    define_table("CODE_BYTES", 128, 128, as_position_independent_swizzle_layout(codes));

    cutlass::detail::Sm1xxBlockScaledBasicChunk<16>::SfAtom scales;
    define_table("SCALE_BYTES", 128, 4, [&](int row, int j) { return scales(row, 16 * j); });
    define_scale_cells<true>("A_SCALE_CELLS");
    define_scale_cells<false>("B_SCALE_CELLS");

    using Load = Copy_Traits<SM100_TMEM_LOAD_16dp256b2x>;
    define_table("LOADED_CELLS", 32, 8, [](int thread, int i) {
        return Load::ValID{}(Load::DstLayout{}(thread, 32 * i)) / 32;
    });

    using Mma = MMA_Traits<SM120::BLOCKSCALED::SM120_16x8x64_TN_VS<E2m1, E2m1, float, Ue4m3, 16>>;
    define_table("MMA_A", 16, 64,
                 [](int row, int k) { return left_inverse(Mma::ALayout{})(row + 16 * k); });
    define_table("MMA_B", 8, 64,
                 [](int column, int k) { return left_inverse(Mma::BLayout{})(column + 8 * k); });
    define_table("MMA_SUMS", 32, 4, Mma::CLayout{});
    define_table("MMA_A_SCALE_ROWS", 8, 2,
                 [](int g, int q) { return Mma::SFALayout{}(4 * g + q, 0); });
    define_table("MMA_B_SCALE_ROWS", 8, 1,
                 [](int g, int q) { return Mma::SFBLayout{}(4 * g + q, 0); });
    define_table("E2M1", 1, 16,
                 [](int, int code) { return (int)(2 * (float)E2m1::bitcast(code)) + 12; });
    define_table("UE4M3", 1, 127,
                 [](int, int code) { return (int)(512 * (float)Ue4m3::bitcast(code)); });
}
