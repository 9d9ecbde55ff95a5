/* The room that a block of the Hopper kernel takes. For C and for kernels. */
#ifndef TLF_ATTENTION_SM90_LAYOUT_H
#define TLF_ATTENTION_SM90_LAYOUT_H

#define TLF_ATTENTION_BLOCKS_PER_SM(dim, rows) ((rows) == 64 && (dim) <= 128 ? 2 : 1)

/* Shared memory: Q, the K ring, the V ring, control words, and the inboxes of an on-chip merge. */
enum { TLF_ATTENTION_CONTROL_BYTES = 1024 };

#define TLF_ATTENTION_SHARED_BYTES(dim, v_dim, rows, keys, stages, q_stages)                       \
    (2 * ((q_stages) * (rows) * (dim) + (stages) * (keys) * ((dim) + (v_dim))) +                   \
     TLF_ATTENTION_CONTROL_BYTES)

/* For each of four warps: its accumulators and its rows' lse, as 16 bytes a lane. */
#define TLF_ATTENTION_WARP_INBOX_BYTES(v_dim) (((v_dim) / 8 + 1) * 512)

#endif
