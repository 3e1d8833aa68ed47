// Copies the rows of a table that ids name, or with SCATTER copies into them. The table has p.depth rows.
// Each thread does a run of four.
#include "runs.cuh"

constexpr int X = FIRST, IDS = SECOND, FAULTS = THIRD, CLAIMS = FOURTH, ROW = AXES - 2;

KERNEL(THREADS, 1) {
  i64 run = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (run >= p.count) return;
  const i64 col = 4 * split(run, (p.size[COL] + 3) / 4);
  const int length = min(p.size[COL] - col, 4LL);
  Place place = locate(p, run, ROW);
  const i64 id_at = place.at[IDS];
  const int id = ((const int*)p.data[IDS])[id_at];
  const i64 row = WRAPS && id < 0 ? id + p.depth : id;
  place.advance(p, COL, col);

  Pack<OUT_TYPE, 4> result = {};
  if (row < 0 || row >= p.depth) {
    int* note = (int*)p.data[FAULTS];
    note[0] = 1, note[1] = id, note[2] = p.depth;
    if (SCATTER) return;
  } else {
    if (present(p, CLAIMS) && ((const int*)p.data[CLAIMS])[row] != id_at) return;
    // Only the table has a step along its rows.
    place.advance(p, ROW, row);
    const Pack<X_TYPE, 4> values = load_run<X_TYPE>(p, X, place, length);
#pragma unroll
    for (int i = 0; i < 4; i++) narrow(result.at[i], widen(values.at[i]));
  }
  store_run(p, OUT, place, length, result);
}
