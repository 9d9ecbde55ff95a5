// What turns q . k into logits, and sums into outputs. Over an e4m3 cache it differs by tile.
#pragma once

#include "attention/tile.cuh"
#include "cuda/ptx/number.cuh"

// The tile's scale of q . k, and that of v.
DEVICE float2 scales_of(const Params &p, const Tile &t) {
    auto read = [head = tlf_quotient(t.head, p.group)](const tlf_head_scales &s) {
        return s.data ? s.data[head * s.stride] : 1;
    };
    return {read(p.scales[0]) * read(p.scales[1]), read(p.scales[2]) * p.v_factor};
}

// These stand for the params of the same names.
template <bool BY_TILE>
struct Scales {
    DEVICE bool transform(const Params &p) const { return p.transform; }
    DEVICE float to_logit(const Params &p) const { return p.to_logit; }
    DEVICE float to_log2(const Params &p) const { return p.to_log2; }
    DEVICE float scale(const Params &p) const { return p.scale; }
    DEVICE float of_values() const { return 1; }
};

template <>
struct Scales<true> {
    float products, values;
    float folded; // to_log2, or 0 for a scale that the softmax cannot take along

    // A whole warp calls this.
    DEVICE void set(const Params &p, float2 given) {
        float both = p.to_log2 * given.x;
        products = warp_uniform(given.x);
        values = warp_uniform(given.y);
        folded = warp_uniform(!p.transform && both >= 0x1p-40f && both <= 0x1p40f ? both : 0);
    }

    DEVICE bool transform(const Params &) const { return !__float_as_uint(folded); }
    DEVICE float to_logit(const Params &p) const {
        return transform(p) ? 1 : p.to_logit * products;
    }
    DEVICE float to_log2(const Params &p) const { return transform(p) ? LOG2_E : folded; }
    DEVICE float scale(const Params &p) const { return p.scale * products; }
    DEVICE float of_values() const { return values; }
};
