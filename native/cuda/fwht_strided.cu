// One pass of the Walsh-Hadamard transform at any strides and dtypes, in REAL arithmetic and in ORDERING.
//
// The last axis holds the points, and the one before it the columns. From the top, the bits of an element's index in
// a tile of 2^TILE_BITS give its row, its point and its column, of which there are p.code bits.
#include "fwht.cuh"

constexpr int COLUMN = AXES - 2, POINT = AXES - 1;
constexpr int TILE = 1 << TILE_BITS, EACH = TILE / THREADS;

// BITS butterflies at once, from bit `low` of the index.
template <int BITS>
INLINE void round_of(REAL* tile, int low) {
  for (int group = threadIdx.x; group < TILE >> BITS; group += THREADS) {
    REAL* first = tile + ((group >> low << (low + BITS)) | (group & ((1 << low) - 1)));
    REAL v[1 << BITS];
#pragma unroll
    for (int i = 0; i < 1 << BITS; i++) v[i] = first[i << low];
    combine<(1 << BITS) - 1>(v);
#pragma unroll
    for (int i = 0; i < 1 << BITS; i++) first[i << low] = v[i];
  }
  __syncthreads();
}

KERNEL(THREADS, 1) {
  __shared__ REAL tile[TILE];
  const int column_bits = p.code, row_shift = column_bits + 63 - __clzll(p.size[POINT]);
  i64 tile_row = blockIdx.x;
  const i64 first_column = split(tile_row, ((p.size[COLUMN] - 1) >> column_bits) + 1) << column_bits;
  const i64 first_row = tile_row << (TILE_BITS - row_shift);
  const Place first = locate(p, first_row, COLUMN);

  // Calls `use` with the index and place of each of the thread's elements that exist.
  auto for_each = [&](auto use) {
#pragma unroll 4
    for (int i = 0; i < EACH; i++) {
      const int index = i * THREADS + threadIdx.x, row = index >> row_shift;
      const i64 column = first_column + (index & ((1 << column_bits) - 1));
      if (first_row + row >= p.count || column >= p.size[COLUMN]) continue;
      Place place = row ? locate(p, first_row + row, COLUMN) : first;
      place.advance(p, COLUMN, column);
      place.advance(p, POINT, (index & ((1 << row_shift) - 1)) >> column_bits);
      use(index, place);
    }
  };

  for (int index = threadIdx.x; index < TILE; index += THREADS) tile[index] = 0;
  with_pointer<REAL>(p, FIRST, [&](auto* x) {
    for_each([&](int index, const Place& place) { tile[index] = widen(x[place.at[FIRST]]); });
  });
  if (present(p, SIGNS_BEFORE))
    for_each([&](int index, const Place& place) { tile[index] *= load<REAL>(p, SIGNS_BEFORE, place.at[SIGNS_BEFORE]); });
  __syncthreads();

  int low = column_bits;
  for (; low + 3 <= row_shift; low += 3) round_of<3>(tile, low);
  for (; low < row_shift; low++) round_of<1>(tile, low);

  // Where the coefficient lies in the tile that belongs at `index`.
  auto natural = [&](u32 index) -> u32 {
    if (ORDERING == NATURAL) return index;
    const int bits = row_shift - column_bits;
    const u32 last = (1 << bits) - 1, point = index >> column_bits & last;
    const u32 rank = ORDERING == ZIGZAG && (first_row + (index >> row_shift)) & 1 ? last - point : point;
    return index ^ (point ^ __brev(ORDERING == DYADIC ? rank : rank ^ rank >> 1) >> (32 - bits)) << column_bits;
  };
  if (present(p, SIGNS_AFTER))
    for_each([&](int index, const Place& place) {
      tile[natural(index)] *= load<REAL>(p, SIGNS_AFTER, place.at[SIGNS_AFTER]);
    });
  with_pointer<REAL>(p, OUT, [&](auto* out) {
    for_each([&](int index, const Place& place) { narrow(out[place.at[OUT]], tile[natural(index)] * REAL(p.alpha)); });
  });
}
