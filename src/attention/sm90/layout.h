/* The room that a block of the Hopper kernel takes. For C and for kernels. */
#ifndef TLF_ATTENTION_SM90_LAYOUT_H
#define TLF_ATTENTION_SM90_LAYOUT_H

#include "attention/params.h"

#define TLF_ATTENTION_BLOCKS_PER_SM(dim, rows) ((rows) == 64 && (dim) <= 128 ? 2 : 1)

/* Shared memory: Q, the K ring, the V ring, two blocks of e4m3 that wait to be widened, control
 * words, and then either a wide kernel's mail or the inboxes of an on-chip merge. */
enum { TLF_ATTENTION_CONTROL_BYTES = 1024 };

/* Each of these gives the bytes for one row. */
#define TLF_E4M3_STRIPS(dim) (((dim) + 127) / 128 * 128)
#define TLF_ATTENTION_K_BYTES(dim, kind) ((kind) == TLF_KIND_fp8 ? TLF_E4M3_STRIPS(dim) : 2 * (dim))
#define TLF_ATTENTION_V_BYTES(dim, v_dim) (TLF_IS_LATENT(dim) ? 0 : 2 * (v_dim))
#define TLF_WAITING_BYTES(dim, kind)                                                               \
    ((kind) == TLF_KIND_widening && (dim) == 64 ? 64 : TLF_E4M3_STRIPS(dim))
#define TLF_WAITING_K_BYTES(dim, kind)                                                             \
    ((kind) == TLF_KIND_widening ? TLF_WAITING_BYTES(dim, kind) : 0)
#define TLF_WAITING_V_BYTES(dim, v_dim, kind)                                                      \
    ((kind) >= TLF_KIND_widening && !TLF_IS_LATENT(dim) ? TLF_WAITING_BYTES(v_dim, kind) : 0)

/* For each thread of a warpgroup: its weights, and its softmax. */
#define TLF_ATTENTION_MAIL_BYTES(dim, keys) (TLF_IS_WIDE(dim) ? ((keys) / 16 + 1) * 2048 : 0)

#define TLF_ATTENTION_SHARED_BYTES(dim, v_dim, rows, keys, stages, q_stages, kind)                 \
    (((q_stages) * (rows) + (stages) * (keys)) * TLF_ATTENTION_K_BYTES(dim, kind) +                \
     (stages) * (keys)*TLF_ATTENTION_V_BYTES(dim, v_dim) +                                         \
     2 * (keys) * (TLF_WAITING_K_BYTES(dim, kind) + TLF_WAITING_V_BYTES(dim, v_dim, kind)) +       \
     TLF_ATTENTION_CONTROL_BYTES + TLF_ATTENTION_MAIL_BYTES(dim, keys))

/* For each of four warps: its accumulators and its rows' lse, as 16 bytes a lane. */
#define TLF_ATTENTION_WARP_INBOX_BYTES(v_dim) (((v_dim) / 8 + 1) * 512)

#endif
