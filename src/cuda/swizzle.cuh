// The swizzle of shared memory, as TMA writes it and as the portable kernels do.
#pragma once

#include "cuda/ptx/thread.cuh"

// Moves the 16-byte pieces of a tile's lines, so that eight lines' like pieces share no bank.
DEVICE uint32_t swizzled(uint32_t offset, int line_bytes) {
    return offset ^ (offset >> 3 & (line_bytes - 16));
}

// Where a piece of a line of 128 bytes then lies.
DEVICE uint32_t swizzled_piece(int line, int piece) {
    return line * 128 + (piece ^ line % 8) * 16;
}
