// Attention on Hopper. A persistent block takes tiles of 64, 128 or 192 query rows.
//
// Warpgroup 0 produces: one warp each loads Q, K and V with TMA, and the Q warp also publishes the
// tile. Each other warpgroup owns 64 rows. Its step issues the previous block's P V and this
// block's Q K^T, and then takes the softmax. Steps run on across tiles, so a tile's last P V goes
// with the next tile's first Q K^T. Warpgroups issue in turns, which puts one's softmax and
// epilogue under another's products.
//
// Shared memory: Q | K ring | V ring | barriers and tiles | inboxes, when splits merge on chip.
// Every tile is stored as strips of 64 columns with the 128-byte swizzle.
#include "attention/epilogue.cuh"
#include "attention/logits.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/ring.cuh"

template <class T, int DIM, int ROWS, int KEYS, int STAGES, int Q_STAGES, bool GENERAL>
struct Attention {
    static_assert(DIM % 64 == 0 && ROWS % 64 == 0 && KEYS % 16 == 0, "whole strips and wgmmas");
    static constexpr int CONSUMERS = ROWS / 64, STRIPS = DIM / 64;
    static constexpr bool MERGES = CONSUMERS == 1;
    static constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP;
    static constexpr int BLOCKS_PER_SM = TLF_ATTENTION_BLOCKS_PER_SM(DIM, ROWS);
    // Up to 256 threads on an SM all have the most registers already.
    static constexpr bool MOVES_REGISTERS = THREADS * BLOCKS_PER_SM > 256;
    static constexpr int PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : 40;
    static constexpr int CONSUMER_REGISTERS = CONSUMERS == 3 ? 160 : CONSUMERS == 2 ? 232 : 216;

    static constexpr int Q_STRIP = ROWS * 128, Q_BYTES = STRIPS * Q_STRIP;
    static constexpr int KV_STRIP = KEYS * 128, KV_BYTES = STRIPS * KV_STRIP;
    static constexpr int K_AT = Q_STAGES * Q_BYTES, V_AT = K_AT + STAGES * KV_BYTES;
    static constexpr int TILES_AT = V_AT + STAGES * KV_BYTES;
    // A tile is read until its epilogue, which comes after the next tile's Q may be released.
    static constexpr int TILE_SLOTS = 4, TILE_BYTES = 48;
    static_assert(TILE_SLOTS >= Q_STAGES + 2, "a published tile outlives its Q");
    static constexpr int Q_RING_AT = TILES_AT + TILE_SLOTS * TILE_BYTES;
    static constexpr int K_RING_AT = Q_RING_AT + Ring<Q_STAGES>::BYTES;
    static constexpr int V_RING_AT = K_RING_AT + Ring<STAGES>::BYTES;
    static constexpr int INBOX_BARRIERS_AT = V_RING_AT + Ring<STAGES>::BYTES;
    static constexpr int INBOXES_AT = TILES_AT + TLF_ATTENTION_CONTROL_BYTES;
    static_assert(INBOX_BARRIERS_AT + 4 * 8 <= INBOXES_AT, "the control words fit");

    // Named barriers, one of each per consumer.
    static constexpr int TURN = 1, SCRUBBED = TURN + CONSUMERS;

    static DEVICE uint32_t tile_slot(int count) {
        return shared_base() + TILES_AT + (unsigned)count % TILE_SLOTS * TILE_BYTES;
    }

    static DEVICE void publish(int count, const Tile &t) {
        auto store = [&](int i, unsigned x, unsigned y, unsigned z, unsigned w) {
            store_shared128(tile_slot(count) + 16 * i, {x, y, z, w});
        };
        store(0, t.blocks, t.last_block, t.clear_first, t.clear_end);
        store(1, t.position, t.keys, t.query, t.queries);
        store(2, t.sequence, t.head, t.q_start, t.split);
    }

    // Consumers read a tile again wherever they need it, and so keep little of it in registers.
    static DEVICE Tile published(int count) {
        uint4 a = load_shared128(tile_slot(count)), b = load_shared128(tile_slot(count) + 16),
              c = load_shared128(tile_slot(count) + 32);
        return {(int)a.x, (int)a.y, (int)a.z, (int)a.w, (int)b.x, (int)b.y,
                (int)b.z, (int)b.w, (int)c.x, (int)c.y, (int)c.z, (int)c.w};
    }

    static DEVICE Inbox inbox_of(int warp) {
        return {shared_base() + INBOXES_AT + warp * TLF_ATTENTION_WARP_INBOX_BYTES(DIM),
                shared_base() + INBOX_BARRIERS_AT + 8 * warp};
    }

    static DEVICE void load_strips(uint32_t to, int strip_bytes, const tlf_tensor_map &map,
                                   uint32_t barrier, int head, int row, int batch, bool streams) {
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++)
            copy_box(to + strip * strip_bytes, map, barrier, 64 * strip, head, row, batch,
                     CONSUMERS == 1 && streams ? Keep::BRIEFLY : Keep::NORMAL);
    }

    // Finds the first tile and waits for the kernel ahead. A plain tile depends on no memory, so it
    // is found first, and `prefetch` may have L2 fetch its data: L2 stays coherent if that changes.
    template <class Prefetch>
    static DEVICE bool first_tile(const Params &p, Schedule<KEYS, GENERAL> &schedule, Tile &t,
                                  Prefetch prefetch) {
        if (GENERAL)
            wait_for_prior_grid();
        bool found = schedule.next(p, t);
        if (!GENERAL) {
            if (found && p.prefetches && elect_one())
                prefetch();
            wait_for_prior_grid();
        }
        return found;
    }

    static DEVICE void prefetch_strips(const tlf_tensor_map &map, int head, int row, int batch) {
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++)
            prefetch_box(map, 64 * strip, head, row, batch);
    }

    static DEVICE void produce_queries(const Params &p) {
        Ring<Q_STAGES> ring(shared_base() + Q_RING_AT);
        Schedule<KEYS, GENERAL> schedule;
        int count = 0;
        Tile t = {};
        bool more = first_tile(p, schedule, t,
                               [&] { prefetch_strips(p.q_map, t.head, t.query, t.sequence); });
        for (; more; more = schedule.next(p, t), count++, ring.advance()) {
            ring.wait_empty();
            if (elect_one()) {
                publish(count, t);
                barrier_expect(ring.full(), p.pack.value * p.tile_queries.value * DIM * 2);
                load_strips(shared_base() + ring.stage * Q_BYTES, Q_STRIP, p.q_map, ring.full(),
                            t.head, t.q_start + t.query,
                            GENERAL && p.batch.cu_seqlens_q ? 0 : t.sequence, false);
            }
        }
        ring.wait_empty();
        if (elect_one()) {
            store_shared32(tile_slot(count), 0); // a tile of no blocks ends the work
            barrier_arrive(ring.full());
        }
    }

    // Each lane loads one segment of a block. A segment that no row sees, or whose page is bad,
    // comes from page -1, which TMA fills with zeros.
    static DEVICE void load_pages(const Params &p, const tlf_tensor_map &map, const Tile &t,
                                  int head, int block, uint32_t to, uint32_t barrier) {
        for (int row = lane_index() * p.segment; row < KEYS; row += 32 * p.segment) {
            int key = block + row, slot = key, within = tlf_take_digit(&slot, p.page_size);
            bool seen = key < t.keys && key + p.segment > t.first_key;
            load_strips(to + row * 128, KV_STRIP, map, barrier, head, within,
                        seen ? tlf_page_of(&p.batch, t.sequence, slot) : -1, p.streams);
        }
        __syncwarp();
    }

    static DEVICE void produce_blocks(const Params &p, const tlf_tensor_map &map, uint32_t stages,
                                      Ring<STAGES> ring) {
        Schedule<KEYS, GENERAL> schedule;
        Tile t = {};
        bool more = first_tile(p, schedule, t, [&] {
            for (int i = 0; i < min(t.blocks, STAGES) && t.keys; i++)
                prefetch_strips(map, tlf_quotient(t.head, p.group), t.last_block - i * KEYS,
                                t.sequence);
        });
        for (; more; more = schedule.next(p, t)) {
            int head = tlf_quotient(t.head, p.group);
            int batch = t.keys == 0 ? -1 : GENERAL && p.batch.cu_seqlens_k ? 0 : t.sequence;
            for (int block = t.last_block; t.blocks--; block -= KEYS, ring.advance()) {
                uint32_t to = stages + ring.stage * KV_BYTES;
                bool paged = GENERAL && p.batch.page_size;
                ring.wait_empty();
                if (elect_one()) {
                    barrier_expect(ring.full(), KV_BYTES);
                    if (!paged)
                        load_strips(to, KV_STRIP, map, ring.full(), head, t.k_start + block, batch,
                                    p.streams);
                }
                if (paged)
                    load_pages(p, map, t, head, block, to, ring.full());
            }
        }
    }

    static DEVICE void produce(const Params &p, int warp) {
        if (warp == 0)
            produce_queries(p);
        else if (warp < 3)
            produce_blocks(p, warp == 1 ? p.k_map : p.v_map,
                           shared_base() + (warp == 1 ? K_AT : V_AT),
                           Ring<STAGES>(shared_base() + (warp == 1 ? K_RING_AT : V_RING_AT)));
        else
            wait_for_prior_grid(), release_next_grid();
    }

    static DEVICE void multiply_keys(float (&s)[KEYS / 2], uint32_t q, uint32_t k) {
        Descriptor a = describe_strips(q), b = describe_strips(k);
#pragma unroll
        for (int i = 0; i < DIM / 16; i++)
            Mma<KEYS>::template shared<T, K_MAJOR, K_MAJOR>(s, a + (i / 4 * Q_STRIP + i % 4 * 32),
                                                            b + (i / 4 * KV_STRIP + i % 4 * 32), i);
    }

    static DEVICE void multiply_values(float (&o)[DIM / 2], const uint32_t (&weights)[KEYS / 4],
                                       uint32_t v, bool accumulate) {
        Descriptor b = describe_strips(v, KV_STRIP);
#pragma unroll
        for (int i = 0; i < KEYS / 16; i++)
            Mma<DIM>::template registers<T, MN_MAJOR>(o, weights + 4 * i, b + i * 2048,
                                                      i || accumulate);
    }

    // Rows of V past the sequence may hold NaN, which a weight of 0 would not cancel. Every
    // consumer zeroes them all, so none has to wait for another.
    static DEVICE void scrub_values(const Ring<STAGES> &ring, int rows, int consumer) {
        if (rows >= KEYS)
            return;
        ring.wait_full();
        uint32_t v = shared_base() + V_AT + ring.stage * KV_BYTES;
#pragma unroll 1
        for (int at = rows * 128 + threadIdx.x % WARPGROUP * 16; at < KV_STRIP;
             at += WARPGROUP * 16)
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++)
                store_shared128(v + strip * KV_STRIP + at, {0, 0, 0, 0});
        fence_async_proxy();
        named_sync(SCRUBBED + consumer, WARPGROUP);
    }

    static DEVICE void pass_turn(int consumer) {
        if (CONSUMERS > 1)
            named_arrive(TURN + (consumer == CONSUMERS - 1 ? 0 : consumer + 1), 2 * WARPGROUP);
    }

    static DEVICE void take_turn(int consumer) {
        if (CONSUMERS > 1)
            named_sync(TURN + consumer, 2 * WARPGROUP);
    }

    // One consumer warpgroup. `tile` counts the tiles begun; `block` is the first key of the block
    // whose scores come next; `left` counts the tile's blocks after that one.
    struct Consumer {
        const Params &p;
        const int warp, index = warp / 4, row = warp * 16 + lane_index() / 4;
        Ring<Q_STAGES> q_ring{shared_base() + Q_RING_AT};
        Ring<STAGES> k_ring{shared_base() + K_RING_AT}, v_ring{shared_base() + V_RING_AT};
        int tile = -1, block, left, clear_first, clear_end;
        float s[KEYS / 2], o[DIM / 2];
        uint32_t weights[KEYS / 4];
        Softmax softmax;

        DEVICE Consumer(const Params &params, int consumer_warp) : p(params), warp(consumer_warp) {}

        DEVICE bool begin_tile() {
            q_ring.wait_full();
            uint4 range = load_shared128(tile_slot(++tile));
            left = warp_uniform((int)range.x) - 1;
            block = warp_uniform((int)range.y);
            clear_first = GENERAL ? warp_uniform((int)range.z) : 0;
            clear_end = warp_uniform((int)range.w);
            return left >= 0;
        }

        // The last block's P V and the next one's Q K^T. The first step has only the one, and the
        // last only the other.
        DEVICE void multiply(bool output, bool accumulate, bool scores) {
            if (output)
                v_ring.wait_full();
            if (scores)
                k_ring.wait_full();
            take_turn(index);
            pin(o), pin(weights), pin(s);
            if (output) {
                wgmma_fence();
                multiply_values(o, weights, shared_base() + V_AT + v_ring.stage * KV_BYTES,
                                accumulate);
                wgmma_commit();
            }
            if (scores) {
                wgmma_fence();
                multiply_keys(s, shared_base() + q_ring.stage * Q_BYTES + index * 64 * 128,
                              shared_base() + K_AT + k_ring.stage * KV_BYTES);
                wgmma_commit();
            }
            pass_turn(index);
            wgmma_wait<0>();
            pin(o), pin(weights), pin(s);
            if (output) {
                v_ring.release();
                v_ring.advance();
            }
            if (scores) {
                k_ring.release();
                k_ring.advance();
            }
            if (left == 0) {
                q_ring.release();
                q_ring.advance();
            }
        }

        DEVICE void weigh(bool fresh) {
            bool hides = block + KEYS > clear_end || (GENERAL && block < clear_first);
            finish_logits<T, GENERAL>(
                p, [&] { return published(tile); }, row, block, hides, s);
            softmax.absorb<T>(p, s, weights, o, fresh);
        }

        DEVICE void run() {
            if (!begin_tile())
                return;
            if (index == CONSUMERS - 1)
                pass_turn(index);
            bool live = true, fresh = true, pending = false, accumulate = false;
#pragma unroll 1
            for (;; pending = true) {
                multiply(pending, accumulate, live);
                if (fresh) {
                    if (MERGES && pending && p.cluster > 1)
                        return merge_in_cluster<T, GENERAL>(p, published(tile - 1), row, softmax, o,
                                                            inbox_of(warp));
                    if (pending)
                        store_tile<T, GENERAL>(p, published(tile - 1), row, softmax, o);
                    if (!live)
                        return;
                    softmax = {};
                    if (GENERAL)
                        scrub_values(v_ring, published(tile).keys - block, index);
                }
                weigh(fresh);
                accumulate = !fresh;
                fresh = left-- == 0;
                block -= KEYS;
                if (fresh)
                    live = begin_tile();
            }
        }
    };

    static DEVICE void set_up(const Params &p, int warp) {
        if (warp == 0 && elect_one()) {
            prefetch_map(p.q_map);
            prefetch_map(p.k_map);
            prefetch_map(p.v_map);
        }
        if (warp == 1) {
            Ring<Q_STAGES>(shared_base() + Q_RING_AT).init(1, 4 * CONSUMERS);
            Ring<STAGES>(shared_base() + K_RING_AT).init(1, 4 * CONSUMERS);
            Ring<STAGES>(shared_base() + V_RING_AT).init(1, 4 * CONSUMERS);
        }
        if (MERGES && p.cluster > 1 && warp >= 4 && elect_one())
            barrier_init(inbox_of(warp - 4).barrier, 1);
        barrier_init_fence();
        __syncthreads();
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
            produce(p, warp);
        } else {
            if (MOVES_REGISTERS)
                grow_registers<CONSUMER_REGISTERS>();
            Consumer(p, warp - 4).run();
        }
    }
};

#define VARIANT(dim, rows, keys, stages, q_stages, kind, cycles)                                   \
    TLF_KERNEL(attention_sm90_d##dim##_q##rows##_k##keys##_##kind, Params,                         \
               Attention<TLF_ELEMENT, dim, rows, keys, stages, q_stages, TLF_KIND_##kind>)
#include "attention/sm90/variants.def"
