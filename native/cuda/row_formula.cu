// A formula with totals over the last axis. LANES threads share a row, and pass over it in runs of four.
//
// Each of the PASSES finds the totals whose terms it can compute, and one more writes the outputs. Every pass names all
// the steps, and the compiler drops those that it does not need. Without WHOLE_ROWS, every output is one value a row.
#include "formula.cuh"

// 0, or the largest or the least value.
template <class T>
INLINE T start_of(int sign) {
  if constexpr (T(0.5) == 0) return sign > 0 ? 0x7fffffff : sign < 0 ? -0x7fffffff - 1 : 0;
  else return sign ? sign * T(__uint_as_float(0x7f800000)) : 0;
}

// Combines one value from every lane of a row, and gives all of them the result.
template <class T, class Combine>
INLINE T across_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < LANES && distance < 32; distance *= 2)
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  if constexpr (LANES > 32) {
    __shared__ T parts[THREADS / 32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = value;
    __syncthreads();
    const T* ours = parts + threadIdx.x / LANES * (LANES / 32);
    value = ours[0];
#pragma unroll
    for (int warp = 1; warp < LANES / 32; warp++) value = combine(value, ours[warp]);
  }
  return value;
}

struct Totals {
#define TOTAL(value, pass, combine, term, start) decltype(start) value = start;
  TOTALS
#undef TOTAL
};

template <int PASS>
INLINE void pass_over(const Params& p, const Place& row, i64 cols, Totals& found) {
  Totals partial[4];
#pragma unroll 2
  for (i64 col = threadIdx.x % LANES * 4; col < cols; col += 4 * LANES) {
    const int length = min(cols - col, 4LL);
    Place place = row;
    place.advance(p, COL, col);
#define ARRAY(value, role, T) const Pack<T, 4> value##_run = load_run<T>(p, role, place, length);
#define NUMBER(value, role, T) const T value = T(p.operand[role].number);
#define OUTPUT(value, role, T) Pack<T, 4> out##role;
    INPUTS
    OUTPUTS
#undef ARRAY
#undef NUMBER
#undef OUTPUT
#pragma unroll
    for (int i = 0; i < 4; i++) {
#define ARRAY(value, role, T) const auto value = widen(value##_run.at[i]);
#define NUMBER(value, role, T)
#define TOTAL(value, pass, combine, term, start)                                   \
  if (pass == PASS && i < length) partial[i].value = combine(partial[i].value, term); \
  const auto value = found.value;
#define OUTPUT(value, role, T) narrow(out##role.at[i], value);
      INPUTS
      STEPS
      OUTPUTS
#undef TOTAL
#undef OUTPUT
    }
#define OUTPUT(value, role, T)                                                     \
  if (p.operand[role].step[COL]) store_run(p, role, place, length, out##role); \
  else if (col == 0) store_run(p, role, place, 1, out##role);
    if constexpr (PASS == PASSES) { OUTPUTS }
  }

#define TOTAL(value, pass, combine, term, start)                                                                     \
  if constexpr (pass == PASS) {                                                                                      \
    const auto mine = combine(combine(partial[0].value, partial[1].value), combine(partial[2].value, partial[3].value)); \
    found.value = across_lanes(mine, [](auto x, auto y) { return combine(x, y); });                                  \
  }
  TOTALS
  if constexpr (PASS < PASSES) pass_over<PASS + 1>(p, row, PASS + 1 < PASSES || WHOLE_ROWS ? cols : min(cols, 1LL), found);
}

KERNEL(THREADS, 1) {
  // Threads past the last row must still reach every shuffle and barrier, so they get a row of no length.
  const i64 row = i64(blockIdx.x) * (THREADS / LANES) + threadIdx.x / LANES;
  Totals found;
  pass_over<0>(p, locate(p, min(row, p.count - 1), COL), row < p.count ? p.size[COL] : 0, found);
}
