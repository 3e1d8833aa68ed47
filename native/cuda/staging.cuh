// Copies from global to shared memory that run behind the arithmetic. They need sm_80.
#pragma once
#include "common.cuh"

// Closes a group of copies, which may be empty.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's last PENDING groups.
template <int PENDING>
INLINE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Reads `bytes`, which is CHUNK or 0, and fills the rest with zeros.
template <int CHUNK>
INLINE void start_copy(u32 to, const char* from, int bytes) {
  if constexpr (CHUNK == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(bytes), "n"(CHUNK) : "memory");
}

// A block's copy of BYTES from each of LINES lines, which lie STRIDE apart in shared memory.
// SWIZZLED is the layout that a warpgroup reads: 128 bytes of every line and then the next 128, with the chunks of each
// in an order that depends on the line.
template <int THREADS, int LINES, int BYTES, int STRIDE, int CHUNK, bool SWIZZLED = false>
struct Panel {
  static constexpr int CHUNKS = BYTES / CHUNK, AT_ONCE = THREADS / CHUNKS & (SWIZZLED ? ~7 : ~0), PITCH = SWIZZLED ? 128 : STRIDE;
  const char* first;
  i64 step;
  int lines, length, byte;
  u32 place;

  // `line_count` lines exist, `line_step` bytes apart and `line_bytes` long. Zeros follow each; absent ones stay unset.
  INLINE Panel(const void* origin, i64 line_step, int line_count, int line_bytes) : step(AT_ONCE * line_step), length(line_bytes) {
    const int line = threadIdx.x / CHUNKS;
    first = (const char*)origin + line * line_step;
    lines = line < AT_ONCE ? line_count - line : 0;
    byte = threadIdx.x % CHUNKS * CHUNK;
    place = line * PITCH + (SWIZZLED ? byte / 128 * LINES * 128 + (byte % 128 ^ line % 8 * 16) : byte);
  }

  INLINE void copy(int stage, const char* panel) const {
    const int start = stage * BYTES + byte;
    const bool exists = start < length;
    const char* from = first + (exists ? start : 0);
    const u32 to = __cvta_generic_to_shared(panel) + place;
#pragma unroll
    for (int line = 0; line < LINES; line += AT_ONCE, from += step)
      if (line < lines) start_copy<CHUNK>(to + line * PITCH, from, exists ? CHUNK : 0);
  }
};
