// The Walsh-Hadamard transform at any strides, from X_TYPE to OUT_TYPE, in one pass over memory. The last three axes
// hold the rows, the columns and the points. fwht_rounds.cuh has the butterflies.
//
// X_RUNS, OUT_RUNS  whether 16 bytes along the closest axis are whole, contiguous and aligned
// BEFORE, AFTER     the types of the signs, or void
#include "fwht_rounds.cuh"

constexpr int ROW = AXES - 3, COLUMN = AXES - 2, POINT = AXES - 1;
constexpr int ROW_SHIFT = COLUMN_BITS + POINT_BITS, ROW_BITS = TILE_BITS + CLUSTER_BITS - ROW_SHIFT;

INLINE int row_of(u32 index) { return index >> ROW_SHIFT; }
INLINE int column_of(u32 index) { return index & ((1 << COLUMN_BITS) - 1); }

// A thread's elements, by the register's part of their index.
struct Share {
  const Params& p;
  Place first;
  int rows, columns;

  INLINE Share(const Params& p, Place tile, int rows, int columns, u32 index)
      : p(p), first(tile), rows(rows - row_of(index)), columns(columns - column_of(index)) {
    first.advance(p, ROW, row_of(index));
    first.advance(p, COLUMN, column_of(index));
    first.advance(p, POINT, (index & POINT_MASK) >> COLUMN_BITS);
  }

  INLINE bool has(u32 index) const {
    return (!ROW_BITS || row_of(index) < rows) && (!COLUMN_BITS || column_of(index) < columns);
  }

  template <class T>
  INLINE T* at(int role, u32 index) const {
    const i64* step = p.operand[role].step;
    const int point = (index & POINT_MASK) >> COLUMN_BITS;
    return (T*)p.data[role] + first.at[role] + row_of(index) * step[ROW] + column_of(index) * step[COLUMN] +
           point * step[POINT];
  }

  template <class T>
  INLINE float read(int role, u32 index) const { return widen(has(index) ? *at<T>(role, index) : T{}); }
};

template <class T> constexpr bool GIVEN = true;
template <> constexpr bool GIVEN<void> = false;

template <class X, class Signs>
INLINE void load_share(const Share& share, Registers& v) {
#pragma unroll
  for (int r = 0; r < REGISTERS; r += LOADED<X>) {
    const u32 index = upright(loaded_in_register(r));
    if constexpr (X_RUNS) {
      unpack<X>(share.has(index) ? *(const uint4*)share.at<X>(FIRST, index) : uint4{0, 0, 0, 0}, v + 4 * r);
    } else {
#pragma unroll
      for (int i = 0; i < 4 * LOADED<X>; i++) v[4 * r + i] = share.read<X>(FIRST, index + i);
    }
  }
  if constexpr (GIVEN<Signs>) {
#pragma unroll
    for (int i = 0; i < 4 * REGISTERS; i++)
      v[i] *= share.read<Signs>(SIGNS_BEFORE, upright(loaded_in_register(i / 4) + i % 4));
  }
}

template <class Out, class Signs>
INLINE void store_share(const Share& share, Registers& v) {
  if constexpr (GIVEN<Signs>) {
#pragma unroll
    for (int i = 0; i < 4 * REGISTERS; i++) v[i] *= share.read<Signs>(SIGNS_AFTER, stored_in_register(i / 4) + i % 4);
  }
#pragma unroll
  for (int r = 0; r < REGISTERS; r += STORED<Out>) {
    const u32 index = stored_in_register(r);
    if constexpr (OUT_RUNS) {
      if (share.has(index)) store_vectors<STORED<Out>>(share.at<Out>(OUT, index), v + 4 * r);
    } else {
#pragma unroll
      for (int i = 0; i < 4 * STORED<Out>; i++)
        if (share.has(index + i)) narrow(*share.at<Out>(OUT, index + i), v[4 * r + i]);
    }
  }
}

TILE_KERNEL {
  i64 rest = blockIdx.x / CLUSTER;
  const i64 column = split(rest, ((p.size[COLUMN] - 1) >> COLUMN_BITS) + 1) << COLUMN_BITS;
  const i64 row = split(rest, ((p.size[ROW] - 1) >> ROW_BITS) + 1) << ROW_BITS;
  Place tile = locate(p, rest, ROW);
  tile.advance(p, ROW, row);
  tile.advance(p, COLUMN, column);
  const int rows = min(p.size[ROW] - row, i64(1) << ROW_BITS);
  const int columns = min(p.size[COLUMN] - column, i64(1) << COLUMN_BITS);

  Registers v;
  load_share<X_TYPE, BEFORE>(Share(p, tile, rows, columns, upright(loaded_by_thread())), v);
  transform_tile(p, v, row & 1);
  store_share<OUT_TYPE, AFTER>(Share(p, tile, rows, columns, stored_by_thread()), v);
}
