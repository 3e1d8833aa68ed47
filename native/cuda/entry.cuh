// What the kernels of top_k share. X is what is left of each row, and PLACES, if it is there, has their indices.
#pragma once
#include "common.cuh"

constexpr int INDICES = FIRST, X = SECOND, PLACES = THIRD, COL = AXES - 1;

// Ranks: unsigned integers in the order of the elements. NaN is above all numbers, and the two zeros are one.
template <class Rank>
INLINE Rank rank_of_float(Rank bits, bool is_nan) {
  constexpr Rank MIDDLE = ~(~Rank(0) >> 1);
  return is_nan ? ~Rank(0) : bits >= MIDDLE ? -bits : MIDDLE + bits;
}
INLINE u32 rank_of(int x) { return u32(x) ^ 0x80000000u; }
INLINE u32 rank_of(float x) { return rank_of_float(__float_as_uint(x), x != x); }
INLINE unsigned long long rank_of(double x) { return rank_of_float<unsigned long long>(__double_as_longlong(x), x != x); }

using Rank = decltype(rank_of(widen(IN{})));

// An element's rank, and its position in the row.
struct alignas(2 * sizeof(Rank)) Entry {
  u32 col;
  Rank rank;
};

INLINE bool beats(Entry a, Entry b) {
  if constexpr (sizeof(Rank) == 8) return a.rank > b.rank || (a.rank == b.rank && a.col < b.col);
  // The same in one comparison of 64 bits: the positions change sides, because the lower one wins.
  using Both = unsigned long long;
  return (Both(a.rank) << 32 | b.col) > (Both(b.rank) << 32 | a.col);
}

template <class T>
INLINE T& element(const Params& p, const Place& row, int role, i64 col) {
  return ((T*)p.data[role])[row.at[role] + col * p.operand[role].step[COL]];
}

INLINE IN fetch_at(const Params& p, const Place& row, u32 col) {
  return element<IN>(p, row, X, min(col, u32(p.depth - 1)));
}

// What lies past the end of a row has the lowest rank, and loses every tie by its position.
INLINE Entry entry_of(const Params& p, IN x, u32 col) { return {col, col < u32(p.depth) ? rank_of(widen(x)) : 0}; }

// Puts an element of X, and its index, at a position of the output.
INLINE void keep(const Params& p, const Place& row, i64 col, i64 position) {
  narrow(element<RESULT>(p, row, OUT, position), widen(element<IN>(p, row, X, col)));
  element<int>(p, row, INDICES, position) = present(p, PLACES) ? element<int>(p, row, PLACES, col) : col;
}
