// A formula of any operands at any strides. Each thread does RUNS runs, and starts all their loads before it computes.
#include "formula.cuh"

KERNEL(THREADS, 1) {
  const i64 first = i64(blockIdx.x) * THREADS * RUNS + threadIdx.x;
  if (first >= p.count) return;
  Place places[RUNS];
  int lengths[RUNS];
#pragma unroll
  for (int r = 0; r < RUNS; r++) {
    // A run past the end loads the last one again, and stores nothing.
    const i64 run = min(first + r * THREADS, p.count - 1);
    i64 row = 0, col = 4 * run;
    if (p.first_axis < COL) row = run, col = 4 * split(row, (p.size[COL] + 3) / 4);
    lengths[r] = min(p.size[COL] - col, 4LL);
    places[r] = locate(p, row, COL);
    places[r].advance(p, COL, col);
  }

#define ARRAY(value, role, T) \
  Pack<T, 4> value##_runs[RUNS]; \
  _Pragma("unroll") for (int r = 0; r < RUNS; r++) value##_runs[r] = load_run<T>(p, role, places[r], lengths[r]);
#define NUMBER(value, role, T) const T value = T(p.operand[role].number);
  INPUTS
#undef ARRAY
#undef NUMBER

#pragma unroll
  for (int r = 0; r < RUNS; r++) {
    if (first + r * THREADS >= p.count) return;
#define OUTPUT(value, role, T) Pack<T, 4> out##role;
    OUTPUTS
#undef OUTPUT
#pragma unroll
    for (int i = 0; i < 4; i++) {
#define ARRAY(value, role, T) const auto value = widen(value##_runs[r].at[i]);
#define NUMBER(value, role, T)
#define OUTPUT(value, role, T) narrow(out##role.at[i], value);
      INPUTS
      STEPS
      OUTPUTS
#undef OUTPUT
    }
#define OUTPUT(value, role, T) store_run(p, role, places[r], lengths[r], out##role);
    OUTPUTS
  }
}
