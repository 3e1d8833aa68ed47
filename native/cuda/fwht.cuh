// What the transform's kernels share.
#pragma once
#include "common.cuh"

constexpr int SIGNS_BEFORE = THIRD, SIGNS_AFTER = FOURTH;

// The orders of `Hadamard` in plan/specs.py.
enum Ordering { NATURAL, DYADIC, SEQUENCY, ZIGZAG };

// Calls `use` with the two values of a butterfly, for each bit of MASK, which is over the index into a thread's values.
template <int MASK, class Real, int COUNT, class Use>
INLINE void each_pair(Real (&v)[COUNT], Use use) {
#pragma unroll
  for (int distance = 1; distance <= MASK; distance *= 2)
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (MASK & distance && !(i & distance)) use(v[i], v[i + distance]);
}

template <int MASK, class Real, int COUNT>
INLINE void combine(Real (&v)[COUNT]) {
  each_pair<MASK>(v, [](Real& low, Real& high) {
    const Real sum = low + high;
    high = low - high, low = sum;
  });
}

// Folds the high bits into the low three. Eight lanes then fall on different banks, if the three bits that they
// stand for differ modulo 3.
INLINE u32 slot(u32 vector) { return vector ^ ((vector >> 3 ^ vector >> 6 ^ vector >> 9 ^ vector >> 12) & 7); }

// Stores VECTORS × 4 values with one instruction.
template <int VECTORS, class T>
INLINE void store_vectors(T* out, const float* v) {
  Pack<u32, VECTORS * sizeof(T)> words;
#pragma unroll
  for (int i = 0; i < VECTORS * sizeof(T); i++) {
    if constexpr (sizeof(T) == 4) words.at[i] = __float_as_uint(v[i]);
    else words.at[i] = pack(T{}, v[2 * i], v[2 * i + 1]);
  }
  store_whole(out, words);
}

// The block asks the L2 cache for `count` elements.
template <int BLOCK, class T>
INLINE void prefetch(const T* first, int count) {
  for (int byte = threadIdx.x * 128; byte < count * sizeof(T); byte += 128 * BLOCK)
    asm volatile("prefetch.global.L2 [%0];" ::"l"((const char*)first + byte));
}

// For blocks that each take all points of COLUMNS columns, which are the last two axes. Points `x` and `out` at this
// block's first column, and gives the number of its columns that exist.
template <int COLUMNS, class X, class Out>
INLINE int find_columns(const Params& p, const X*& x, Out*& out) {
  i64 rest = blockIdx.x;
  const i64 column = COLUMNS * split(rest, (p.size[AXES - 2] - 1) / COLUMNS + 1);
  const Place place = locate(p, rest, AXES - 2);
  x = (const X*)p.data[FIRST] + place.at[FIRST] + column;
  out = (Out*)p.data[OUT] + place.at[OUT] + column;
  return min(p.size[AXES - 2] - column, i64(COLUMNS));
}

// COUNT of the signs, which repeat with a period of p.depth. That is mostly N, which is quicker to divide by.
template <class T, int COUNT, int N>
INLINE Pack<T, COUNT> signs_at(const Params& p, int role, u32 index) {
  const T* signs = (const T*)p.data[role] + p.operand[role].offset;
  return *(const Pack<T, COUNT>*)(signs + (p.depth == N ? index % N : index % u32(p.depth)));
}
