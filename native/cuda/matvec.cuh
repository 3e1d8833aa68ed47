// What both mat-vec kernels share. A block multiplies all rows of a, up to ROWS, with COLS columns of b. Both are
// contiguous along k and read 16 bytes at a time. Its WARPS warps share out k, and their sums meet in shared memory.
#pragma once
#include "epilogue.cuh"

// The weights are read once, so they must not push the rows of a out of L1.
INLINE uint4 stream_load(const uint4* address, bool wanted) {
  uint4 v = {0, 0, 0, 0};
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0;"
      "  @wanted ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
      : "l"(address), "r"(int(wanted)));
  return v;
}

// Row `line` of a or column `line` of b. One past the edge repeats the last, and its results are never stored.
template <class T>
INLINE const uint4* line_of(const Params& p, const Place& place, int role, int axis, i64 line) {
  const i64 index = place.at[role] + min(line, p.size[axis] - 1) * p.operand[role].step[axis];
  return (const uint4*)((const T*)p.data[role] + index);
}

template <int COLS>
INLINE void finish_block(const Params& p, float (&partial)[WARPS][ROWS][COLS]) {
  // Found again here, so that it takes no registers in the main loop.
  const Place place = locate(p, blockIdx.y, ROW);
  __syncthreads();
  const int results = min(int(p.size[ROW]), ROWS) * COLS;
  for (int i = threadIdx.x; i < results; i += 32 * WARPS) {
    const int row = i / COLS;
    const i64 col = i64(blockIdx.x) * COLS + i % COLS;
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) sum += partial[warp][row][i % COLS];
    if (col < p.size[COL]) finish(p, place, row, col, sum);
  }
}
