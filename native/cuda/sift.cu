// The p.alpha largest elements of each tile of a row of p.depth, in order, where those are no more than MOST. Each
// thread holds EACH elements.
//
// The p.alpha-th best of the threads' own best is a bar that all of the wanted elements reach. Only that many threads
// have any that do, and as a rule about one each. Those few find their positions by counting the ones that beat them.
#include "entry.cuh"

KERNEL(THREADS, 4) {
  __shared__ Entry bests[THREADS], bar, finalists[MOST * EACH];
  __shared__ int count;
  constexpr int TILE = THREADS * EACH;
  const int kept = p.alpha;
  i64 flat = blockIdx.x;
  const u32 number = split(flat, (p.depth + TILE - 1) / TILE);
  const Place row = locate(p, flat, COL);
  const auto col = [&](int i) { return number * TILE + i * THREADS + threadIdx.x; };

  // All loads are started before any is used.
  IN loaded[EACH];
#pragma unroll
  for (int i = 0; i < EACH; i++) loaded[i] = fetch_at(p, row, col(i));
  Entry best = entry_of(p, loaded[0], col(0));
#pragma unroll
  for (int i = 1; i < EACH; i++) {
    const Entry entry = entry_of(p, loaded[i], col(i));
    if (entry.rank > best.rank) best = entry;
  }
  bests[threadIdx.x] = best;
  __syncthreads();

  int better = 0;
#pragma unroll 16
  for (int other = 0; other < THREADS; other++) better += beats(bests[other], best);
  if (better == kept - 1) bar = best, count = 0;
  __syncthreads();

  // No two entries are equal, so the order in which they get their slots has no effect on the result.
  if (better < kept) {
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      const Entry entry = entry_of(p, loaded[i], col(i));
      if (!beats(bar, entry)) finalists[atomicAdd(&count, 1)] = entry;
    }
  }
  __syncthreads();

  for (int i = threadIdx.x; i < count; i += THREADS) {
    const Entry entry = finalists[i];
    int position = 0;
    for (int other = 0; other < count; other++) position += beats(finalists[other], entry);
    if (position < kept && entry.col < p.depth) keep(p, row, entry.col, i64(number) * kept + position);
  }
}
