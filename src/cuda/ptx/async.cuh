// Each thread's own asynchronous copies from global to shared memory, awaited in groups.
// Other threads see a copy once its thread has waited for it and a barrier has followed.
#pragma once

#include "cuda/ptx/thread.cuh"

// Copies 16 aligned bytes, past L1.
DEVICE void copy_async(uint32_t to, const void *from) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from)
                 : "memory");
}

// Where `valid` is false it reads nothing, and writes zeros.
DEVICE void copy_async(uint32_t to, const void *from, bool valid) {
    asm volatile("{\n.reg .pred skip;\nsetp.eq.b32 skip, %2, 0;\n"
                 "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip;\n}" ::"r"(to),
                 "l"(from), "r"((int)valid)
                 : "memory");
}

// The same for 8 bytes, through L1.
DEVICE void copy_async8(uint32_t to, const void *from, bool valid) {
    asm volatile("{\n.reg .pred skip;\nsetp.eq.b32 skip, %2, 0;\n"
                 "cp.async.ca.shared.global.L2::128B [%0], [%1], 8, skip;\n}" ::"r"(to),
                 "l"(from), "r"((int)valid)
                 : "memory");
}

// Does nothing unless `condition` holds. Predicated, so that a main loop has no branch.
DEVICE void copy_async_if(bool condition, uint32_t to, const void *from, bool valid = true) {
    asm volatile("{\n.reg .pred p, ignore;\nsetp.ne.b32 p, %2, 0;\nsetp.eq.b32 ignore, %3, 0;\n"
                 "@p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, ignore;\n}" ::"r"(to),
                 "l"(from), "r"((int)condition), "r"((int)valid)
                 : "memory");
}

// Closes a group, which may be empty.
DEVICE void async_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most PENDING of this thread's latest groups are still running.
template <int PENDING>
DEVICE void async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
