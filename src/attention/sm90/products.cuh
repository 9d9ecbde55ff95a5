// A warpgroup's two products for one block of keys.
#pragma once

#include <type_traits>

#include "attention/sm90/shape.cuh"
#include "cuda/ptx/wgmma.cuh"

template <class T, class S>
DEVICE void multiply_keys(float (&s)[S::KEYS / 2], uint32_t q, uint32_t k) {
    using Element = std::conditional_t<S::FP8, e4m3, T>;
    Descriptor a = describe_strips(q), b = describe_strips(k);
#pragma unroll
    for (int i = 0; i < S::DIM / (S::FP8 ? 32 : 16); i++)
        Mma<S::KEYS>::template shared<Element, K_MAJOR, K_MAJOR>(
            s, a + (i / 4 * S::Q_STRIP + i % 4 * 32), b + (i / 4 * S::KV_STRIP + i % 4 * 32), i);
}

template <class T, class S, int COUNT>
DEVICE void multiply_values(float (&o)[COUNT], const uint32_t (&weights)[S::KEYS / 4], uint32_t v,
                            bool accumulate) {
    Descriptor b = describe_strips(v, S::KV_STRIP);
#pragma unroll
    for (int i = 0; i < S::KEYS / 16; i++)
        Mma<2 * COUNT>::template registers<T, MN_MAJOR>(o, weights + 4 * i, b + i * 2048,
                                                        i || accumulate);
}
