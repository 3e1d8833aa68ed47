// The Walsh-Hadamard transform of dense rows, from X_TYPE to OUT_TYPE, in one pass over memory. A tile holds one row
// or several, or the tiles of a cluster hold one together. fwht_rounds.cuh has the butterflies.
//
// SIGNS     the role of the signs, or OUT for none
// PREFETCH  if not 0, a block asks the cache for the tile that many ahead, so that memory works while it computes
#include "fwht_rounds.cuh"

// The signs repeat with a period of p.depth elements.
template <class Index>
INLINE void apply_signs(const Params& p, i64 start, u32 of_thread, Index in_register, Registers& v) {
  const u32 period = p.depth, first = split(start, p.depth) + of_thread;
  const auto* signs = (const Pack<SIGNS_TYPE, 4>*)((const SIGNS_TYPE*)p.data[SIGNS] + p.operand[SIGNS].offset);
#pragma unroll
  for (int r = 0; r < REGISTERS; r++) {
    const u32 index = first + in_register(r);
    const auto four = signs[(period & (period - 1) ? index % period : index & (period - 1)) / 4];
#pragma unroll
    for (int i = 0; i < 4; i++) v[4 * r + i] *= widen(four.at[i]);
  }
}

// Unless the tile is WHOLE, only its first `length` elements exist.
template <bool WHOLE>
INLINE void transform(const Params& p, i64 start, int length) {
  const X_TYPE* x = (const X_TYPE*)p.data[FIRST] + p.operand[FIRST].offset;
  OUT_TYPE* out = (OUT_TYPE*)p.data[OUT] + p.operand[OUT].offset;

  constexpr int VECTORS = LOADED<X_TYPE>;
  static_assert(VECTORS == 1 || (layouts[0] & 15) == 0, "16 bytes of a half type are two vectors");
  const int first = loaded_by_thread();
  uint4 bits[REGISTERS / VECTORS];
#pragma unroll
  for (int i = 0; i < REGISTERS / VECTORS; i++) {
    const int index = loaded_in_register(i * VECTORS);
    bits[i] = WHOLE || index < length - first ? *(const uint4*)(x + start + first + index) : uint4{0, 0, 0, 0};
  }
  if (PREFETCH && blockIdx.x + PREFETCH < p.count >> TILE_BITS)
    prefetch<1 << THREAD_BITS>(x + (i64(blockIdx.x + PREFETCH) << TILE_BITS), 1 << TILE_BITS);
  Registers v;
#pragma unroll
  for (int i = 0; i < REGISTERS / VECTORS; i++) unpack<X_TYPE>(bits[i], v + 4 * VECTORS * i);
  if constexpr (SIGNS == SIGNS_BEFORE) apply_signs(p, start, first, [](int r) { return loaded_in_register(r); }, v);

  transform_tile(p, v, start >> POINT_BITS & 1);

  const int last = stored_by_thread();
  if constexpr (SIGNS == SIGNS_AFTER) apply_signs(p, start, last, [](int r) { return stored_in_register(r); }, v);
#pragma unroll
  for (int r = 0; r < REGISTERS; r += STORED<OUT_TYPE>) {
    const int index = stored_in_register(r);
    if (WHOLE || index < length - last) store_vectors<STORED<OUT_TYPE>>(out + start + last + index, v + 4 * r);
  }
}

TILE_KERNEL {
  const i64 start = i64(blockIdx.x / CLUSTER) << (TILE_BITS + CLUSTER_BITS);
  if (POINT_BITS >= TILE_BITS || p.count - start >= 1 << TILE_BITS) transform<true>(p, start, 0);
  else transform<false>(p, start, p.count - start);
}
