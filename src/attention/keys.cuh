// How a tile's keys are found: which blocks it reads, and where each key lies.
#pragma once

#include "attention/tile.cuh"

// A block is named by its first key, plus this if the mask may change any of its logits.
constexpr int MASKED = 1;

template <int KEYS, bool GENERAL>
struct Keys {
    static DEVICE bool listed(const Params &p) { return GENERAL && p.lists; }
    static DEVICE bool paged(const Params &p) { return GENERAL && p.batch.page_size; }

    static DEVICE int block(const Params &p, int number) {
        return listed(p) ? p.lists[number] : number * KEYS + (GENERAL && p.mask ? MASKED : 0);
    }

    static DEVICE int first_of(int block) { return GENERAL ? block & ~MASKED : block; }

    // Whether a row may see any of so many keys.
    static DEVICE bool seen(const Tile &t, int key, int count = 1) {
        return key < t.keys && (!GENERAL || key + count > t.first_key);
    }

    // An index of k's first dimension, and of its second. What `outer` -1 stands for reads as
    // zeros.
    struct Place {
        int outer, row;
    };

    static DEVICE Place in_rows(const Params &p, const Tile &t, int key) {
        int outer = GENERAL && p.batch.cu_seqlens_k ? 0 : t.sequence;
        return {t.keys ? outer : -1, GENERAL ? t.k_start + key : key};
    }

    // For a loader that reads only the rows which some row sees.
    static DEVICE Place in_either(const Params &p, const Tile &t, int key) {
        if (paged(p))
            return in_pages(p, t, key);
        return seen(t, key) ? in_rows(p, t, key) : Place{-1, 0};
    }

    // For `count` keys of one page. A page that no row sees is never looked up.
    static DEVICE Place in_pages(const Params &p, const Tile &t, int key, int count = 1) {
        int slot = key, row = tlf_take_digit(&slot, p.page_size);
        return {seen(t, key, count) ? tlf_page_of(&p.batch, t.sequence, slot) : -1, row};
    }
};
