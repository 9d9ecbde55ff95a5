// Attention on Hopper. A persistent block takes tiles of 64, 128 or 192 query rows.
//
// Warpgroup 0 produces, and each other one owns 64 rows. Its step issues the previous block's P V
// and this block's Q K^T, and then takes the softmax. Steps run on across tiles, so a tile's last
// P V goes with the next tile's first Q K^T. Warpgroups issue in turns, which puts one's softmax
// and epilogue under another's products. One whose rows do not exist, or see none of a block, only
// keeps step.
//
// A step's branches lie in series with its products and its softmax. So clear blocks, which need no
// mask and start no tile, have a loop of their own.
#include "attention/logits.cuh"
#include "attention/sm90/follower.cuh"
#include "attention/sm90/merge.cuh"
#include "attention/sm90/producer.cuh"

template <class T, class S>
struct Attention {
    static constexpr int DIM = S::DIM, V_DIM = S::V_DIM, KEYS = S::KEYS, STAGES = S::STAGES;
    static constexpr int CONSUMERS = S::CONSUMERS, GROUPS = CONSUMERS + S::WIDE,
                         KV_STRIP = S::KV_STRIP;
    static constexpr bool GENERAL = S::GENERAL, MERGES = GROUPS == 1;
    static constexpr bool IDLES = CONSUMERS > 1;

    // A loop of its own for clear blocks gains nothing where tensor cores or widening bind.
    static constexpr bool TENSOR_BOUND = CONSUMERS == 2 && V_DIM >= (GENERAL ? 256 : 192);
    static constexpr bool CRUISES = S::FP8 || !(S::WIDENS || TENSOR_BOUND);
    // Overlapping takes a second set of weights, and copies that 64 dims do not repay.
    static constexpr bool OVERLAPS = GROUPS == CONSUMERS && CONSUMERS < 3 && DIM > 64 &&
                                     V_DIM <= (S::FP8 ? 128 : 256) && V_DIM / 2 + KEYS <= 192;

    static constexpr int THREADS = (GROUPS + 1) * WARPGROUP;
    static constexpr int BLOCKS_PER_SM = TLF_ATTENTION_BLOCKS_PER_SM(DIM, S::ROWS);
    // Up to 256 threads on an SM all have the most registers already.
    static constexpr bool MOVES_REGISTERS = THREADS * BLOCKS_PER_SM > 256;
    static constexpr int PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : GENERAL ? 56 : 40;
    static constexpr int CONSUMER_REGISTERS =
        (65536 / BLOCKS_PER_SM / THREADS / 8 * 8 * (GROUPS + 1) - PRODUCER_REGISTERS) / GROUPS / 8 *
        8;

    // Named barriers, one of the first two for each consumer. The producer's come after.
    static constexpr int TURN = 1, SCRUBBED = TURN + CONSUMERS, BEGUN = SCRUBBED + CONSUMERS;
    static_assert(BEGUN < QUERIES_ASKED, "no barrier has two uses");

    static DEVICE Inbox inbox_of(int warp) {
        return {shared_base() + S::INBOXES_AT + warp * TLF_ATTENTION_WARP_INBOX_BYTES(V_DIM),
                shared_base() + S::INBOX_BARRIERS_AT + 8 * warp};
    }

    // A consumer zeroes the rows from `first` up to `end` of each strip, for its own products.
    template <int STRIPS, int STRIP_BYTES>
    static DEVICE void scrub(uint32_t start, int first, int end, int consumer) {
#pragma unroll 1
        for (int at = first * 128 + threadIdx.x % WARPGROUP * 16; at < end * 128;
             at += WARPGROUP * 16)
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++)
                store_shared128(start + strip * STRIP_BYTES + at, {0, 0, 0, 0});
        fence_async_proxy();
        named_sync(SCRUBBED + consumer, WARPGROUP);
    }

    // Rows of V past the sequence may hold NaN, which a weight of 0 would not cancel. Every
    // consumer zeroes them all, so none has to wait for another.
    static DEVICE void scrub_values(const Ring<STAGES> &ring, int rows, int consumer) {
        if (rows >= KEYS)
            return;
        ring.wait_full();
        uint32_t v = shared_base() + S::V_AT + ring.stage * S::V_BYTES;
        scrub<V_DIM / 64, KV_STRIP>(v, rows, KEYS, consumer);
    }

    // Where the heads do not divide a tile, no load fills its last rows of Q. What an earlier
    // kernel left there could make their references move in every block, and slow all other rows.
    static DEVICE void scrub_queries(const Params &p, int consumer) {
        int rows = p.pack.value * p.tile_queries.value, end = 64 * (consumer + 1);
        if (rows < end)
            scrub<S::Q_STAGES * S::K_STRIPS, S::Q_STRIP>(shared_base(), max(rows, end - 64), end,
                                                         consumer);
    }

    static DEVICE void pass_turn(int consumer) {
        if (CONSUMERS > 1)
            named_arrive(TURN + (consumer == CONSUMERS - 1 ? 0 : consumer + 1), 2 * WARPGROUP);
    }

    static DEVICE void take_turn(int consumer) {
        if (CONSUMERS > 1)
            named_sync(TURN + consumer, 2 * WARPGROUP);
    }

    // One consumer warpgroup. `tile` counts the tiles begun; `number` is that of the block whose
    // scores come next; `left` counts the tile's blocks after that one, and is -1 after all tiles.
    struct Consumer {
        using Weights = uint32_t[KEYS / 4];

        const Params &p;
        const int warp, index = warp / 4;
        Ring<S::Q_STAGES> q_ring{shared_base() + S::Q_RING_AT};
        Ring<STAGES> k_ring{shared_base() + S::K_RING_AT}, v_ring{shared_base() + S::V_RING_AT};
        int tile = -1, number, left, clear_first, clear_end, top;
        bool was_busy = true; // in the last step
        float s[KEYS / 2], o[V_DIM / (2 + 2 * S::WIDE)];
        Weights weights;
        Softmax<S::WIDENS> softmax;
        Mail<S> mail;

        DEVICE Consumer(const Params &params, int consumer_warp) : p(params), warp(consumer_warp) {}

        // Three consumers have no register to keep it in.
        DEVICE int row() const {
            return warp * 16 + (CONSUMERS == 3 ? fresh_lane_index() : lane_index()) / 4;
        }

        // The highest number of a block that it works on, or -1 if it has no rows. Rows that see no
        // key take one block too, which clears their outputs.
        DEVICE int top_block(const Tile &t) const {
            if (t.queries * p.pack.value <= 64 * index)
                return -1;
            int end =
                tlf_end_key(&p.batch, t.position + tlf_quotient(64 * index + 63, p.pack), t.keys);
            return S::Source::listed(p) ? INT32_MAX : max((max(end, 1) - 1u) / KEYS, t.first);
        }

        DEVICE bool busy() const { return !IDLES || number <= top; }

        DEVICE bool begin_tile() {
            q_ring.wait_full();
            uint4 range = load_shared128(S::tile_slot(++tile));
            left = warp_uniform((int)range.x) - 1;
            number = warp_uniform((int)range.y) + left;
            clear_first = GENERAL ? warp_uniform((int)range.z) : 0;
            clear_end = warp_uniform((int)range.w);
            if (IDLES)
                top = warp_uniform(top_block(S::published(tile)));
            return left >= 0;
        }

        DEVICE void issue_output(bool accumulate) {
            wgmma_fence();
            multiply_values<T, S>(o, weights, shared_base() + S::V_AT + v_ring.stage * S::V_BYTES,
                                  accumulate);
            wgmma_commit();
        }

        DEVICE void issue_scores() {
            wgmma_fence();
            multiply_keys<T, S>(s, shared_base() + q_ring.stage * S::Q_BYTES + index * 64 * 128,
                                shared_base() + S::K_AT + k_ring.stage * S::K_BYTES);
            wgmma_commit();
        }

        // The last block's P V and the next one's Q K^T. The first step has only the one, and the
        // last only the other. Returns the next block, which it looks up while they run, unless
        // that is known to be CLEAR.
        template <bool CLEAR = false>
        DEVICE int multiply(bool output, bool accumulate, bool scores) {
            if constexpr (S::WIDE) {
                if (output) {
                    mail.send(weights, softmax);
                    multiply_half<T, S>(p, v_ring, 0, o, weights, accumulate);
                }
                output = false;
            }
            if (output)
                v_ring.wait_full();
            if (scores)
                k_ring.wait_full();
            if (S::gathers(p))
                fence_async_proxy();
            take_turn(index);
            pin(o), pin(weights), pin(s);
            if (output && (CLEAR || was_busy))
                issue_output(accumulate);
            if (scores && (CLEAR || busy()))
                issue_scores();
            pass_turn(index);
            int block = scores && !CLEAR ? S::Source::block(p, number) : 0;
            wgmma_wait<0>();
            pin(o), pin(weights), pin(s);
            if (output) {
                v_ring.release();
                v_ring.advance();
            }
            if (scores) {
                if (!S::LATENT)
                    k_ring.release();
                k_ring.advance();
            }
            barrier_arrive_for_warp_if(left == 0, q_ring.empty());
            return block;
        }

        // The blocks after this one that every row sees in full, and whose logits are q . k itself.
        DEVICE int clear_blocks() const {
            if (number * KEYS > clear_end ||
                (GENERAL && (p.lists || p.mask || softmax.transform(p))))
                return 0;
            return GENERAL ? min(left, number - (int)((clear_first + KEYS - 1u) / KEYS)) : left;
        }

        // A step over a clear block, whose softmax runs under the step's own P V.
        template <class Attempt>
        DEVICE bool overlap(bool accumulate, Attempt attempt) {
            k_ring.wait_full();
            v_ring.wait_full();
            if (S::gathers(p))
                fence_async_proxy();
            take_turn(index);
            pin(o), pin(weights), pin(s);
            issue_scores();
            issue_output(accumulate);
            pass_turn(index);
            wgmma_wait<1>();
            pin(s);
            k_ring.release();
            k_ring.advance();
            barrier_arrive_for_warp_if(left == 0, q_ring.empty());
            Weights next;
            bool done = attempt(next);
            pin(next);
            wgmma_wait<0>(); // the same one in every warp, whether it is done or not
            pin(o), pin(weights);
            v_ring.release();
            v_ring.advance();
            if (!done)
                return false;
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++)
                weights[i] = next[i];
            return true;
        }

        // Runs through the clear blocks with few branches, and returns whether it left one for
        // absorb(). Warps differ in that, but each then comes back, so all issue the same wgmmas.
        DEVICE bool cruise(bool &accumulate, bool (&stale)[2]) {
            float bias[2] = {softmax.bias_of(p, 0), softmax.bias_of(p, 1)};
            auto attempt = [&](Weights &to) {
                accumulate = true;
                return softmax.template attempt<T>(p, s, bias, to, stale);
            };
#pragma unroll 1
            for (int count = clear_blocks(); count > 0; count--) {
                left--, number--;
                if (!OVERLAPS)
                    multiply<true>(true, accumulate, true);
                if (!(OVERLAPS ? overlap(accumulate, attempt) : attempt(weights)))
                    return true;
            }
            return false;
        }

        template <class Out>
        DEVICE void store_as(bool merges) {
            merges ? merge_in_cluster<Out, GENERAL>(p, S::published(tile - 1), row(), softmax, o,
                                                    inbox_of(warp))
                   : store_tile<Out, GENERAL>(p, S::published(tile - 1), row(), softmax, o);
        }

        DEVICE void store(bool merges) {
            S::FP8 &&p.dtype == TLF_BF16 ? store_as<bf16>(merges) : store_as<T>(merges);
        }

        DEVICE void run() {
            bool any = begin_tile();
            if (S::WIDE)
                named_arrive(BEGUN, 2 * WARPGROUP);
            if (!any)
                return;
            if (index == CONSUMERS - 1)
                pass_turn(index);
            bool fresh = true, pending = false, accumulate = false;
#pragma unroll 1
            for (;; pending = true) {
                int block = multiply(pending, accumulate, left >= 0);
                if (fresh) {
                    if (MERGES && pending && p.cluster > 1)
                        return store(true);
                    if (pending && was_busy)
                        store(false);
                    if (left < 0)
                        return;
                    softmax = {};
                    if constexpr (S::WIDENS)
                        softmax.set(p, scales_of(p, S::published(tile)));
                    if (GENERAL && !S::WIDENS && busy() && !S::gathers(p))
                        scrub_values(v_ring, S::published(tile).keys - S::Source::first_of(block),
                                     index);
                }
                if (busy()) {
                    fresh |= !was_busy;
                    finish_logits<T, GENERAL>(
                        p, softmax, [&] { return S::published(tile); }, row(), block, clear_first,
                        clear_end, s);
                    bool stale[2] = {};
#pragma unroll 1
                    do {
                        softmax.template absorb<T>(p, s, weights, o, fresh, stale);
                        accumulate = !fresh;
                        fresh = false;
                    } while (CRUISES && cruise(accumulate, stale));
                }
                was_busy = busy();
                fresh = left-- == 0;
                number--;
                if (fresh) {
                    q_ring.advance();
                    begin_tile();
                }
            }
        }
    };

    static DEVICE void set_up(const Params &p, int warp) {
        int loaders = S::gathers(p) ? 32 * GATHERERS : 1;
        if (warp == 0 && elect_one()) {
            prefetch_map(p.q_map);
            if (!S::gathers(p))
                prefetch_map(p.k_map), prefetch_map(p.v_map);
        }
        if (warp == 1) {
            Ring<S::Q_STAGES>(shared_base() + S::Q_RING_AT).init(1, 4 * CONSUMERS);
            if (!S::LATENT)
                Ring<STAGES>(shared_base() + S::K_RING_AT).init(loaders, 4 * CONSUMERS);
            Ring<STAGES>(shared_base() + S::V_RING_AT)
                .init(S::FP8 && loaders == 1 ? GATHERERS : loaders, 4 * GROUPS);
            if (S::FP8)
                Ring<2>(shared_base() + S::ROOM_RING_AT).init(1, GATHERERS);
            if (S::WIDE)
                Mail<S>().init(WARPGROUP, WARPGROUP);
        }
        if (warp == 3)
            Ring<1>(shared_base() + S::TILE_RING_AT).init(1, 3);
        if (MERGES && p.cluster > 1 && warp >= 4 && elect_one())
            barrier_init(inbox_of(warp - 4).barrier, 1);
    }

    // Every warp comes here once, before it uses another's barriers. The one that finds tiles uses
    // none, and so has no need to wait for its own block.
    static DEVICE void meet(const Params &p, bool waits) {
        barrier_init_fence();
        waits ? sync_roles(THREADS) : named_arrive(0, THREADS);
        if (MERGES && p.cluster > 1) {
            cluster_arrive_relaxed();
            cluster_wait();
        }
    }

    static DEVICE void run(const Params &p) {
        int warp = warp_index();
        set_up(p, warp);
        if (warp < 4) {
            if (MOVES_REGISTERS)
                shrink_registers<PRODUCER_REGISTERS>();
            if (warp == 3)
                return meet(p, false), find_tiles<S>(p);
            meet(p, true);
            load_tiles<T, S>(p, warp);
        } else {
            warm_params<offsetof(Params, batch), 4 * GROUPS>(p, warp - 4);
            if (MOVES_REGISTERS)
                grow_registers<CONSUMER_REGISTERS>();
            meet(p, true);
            if constexpr (S::WIDE)
                if (warp >= 8) {
                    named_sync(BEGUN, 2 * WARPGROUP);
                    return follow<T, S>(p, (warp - 8) * 16 + lane_index() / 4);
                }
            scrub_queries(p, warp / 4 - 1);
            Consumer(p, warp - 4).run();
        }
    }
};

// An image holds either the kernels for a q of one 16-bit type, or those for e4m3.
#define KERNEL(T, dims, rows, keys, stages, q_stages, kind)                                        \
    TLF_KERNEL(attention_sm90_d##dims##_q##rows##_k##keys##_##kind, Params,                        \
               Attention<T, Shape<TLF_K_DIM_##dims, TLF_V_DIM_##dims, rows, keys, stages,          \
                                  q_stages, TLF_KIND_##kind>>)
#ifdef TLF_ELEMENT
#define VARIANT(dims, rows, keys, stages, q_stages, kind, cycles)                                  \
    KERNEL(TLF_ELEMENT, dims, rows, keys, stages, q_stages, kind)
#define FP8_VARIANT(...)
#else
#define VARIANT(...)
#define FP8_VARIANT(dims, rows, keys, stages, q_stages, cycles)                                    \
    KERNEL(f16, dims, rows, keys, stages, q_stages, fp8)
#endif
#include "attention/sm90/variants.def"
