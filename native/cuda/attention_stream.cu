// Attention for few rows, whose time goes into reading the keys and values once.
//
// A team of LANES threads shares a key, each with runs of eight of it. Each team takes its own keys and keeps a softmax
// of its own, so no thread waits for another warp until the end joins the teams.
// VECTORS  whether the runs of K and V are whole, contiguous and aligned
// CLUSTER  if more than 1, the splits of a single row are the blocks of a cluster, and join with no second kernel
#include "attention.cuh"

constexpr int RUN = 8, WIDEST = WIDTH > VALUE_WIDTH ? WIDTH : VALUE_WIDTH;
constexpr int LANES = WIDEST <= 32 ? 4 : WIDEST <= 64 ? 8 : WIDEST <= 128 ? 16 : 32;
constexpr int TEAMS = THREADS / LANES, WARPS = THREADS / 32, COLS = RUN * LANES;
constexpr int RUNS = (WIDEST + RUN * LANES - 1) / (RUN * LANES), HELD = RUN * RUNS;
// The keys whose loads a team has in flight.
constexpr int UNROLL = RUNS > 1 || sizeof(REAL) == 8 ? 1 : ROWS > 1 && sizeof(K_TYPE) > 2 ? 2 : 4;
constexpr int ALONE_KEYS = 2 * TEAMS * UNROLL;

INLINE int column(int lane, int held) { return (held / RUN * LANES + lane) * RUN + held % RUN; }

// This lane's runs of one key or value, with zeros past its end.
template <class T, int width>
INLINE void fetch(const Job& job, int role, i64 key, int lane, Pack<T, RUN> (&runs)[RUNS]) {
  const i64* step = job.p.operand[role].step;
  const T* line = (const T*)job.p.data[role] + job.place.at[role] + key * step[TOKEN];
#pragma unroll
  for (int run = 0; run < RUNS; run++) {
    const int col = column(lane, run * RUN);
    runs[run] = {};
    if (VECTORS && col < width) runs[run] = *(const Pack<T, RUN>*)(line + col);
#pragma unroll
    for (int i = 0; i < RUN; i++)
      if (!VECTORS && col + i < width) runs[run].at[i] = line[(col + i) * step[COL]];
  }
}

#if CLUSTER > 1
extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) run(const __grid_constant__ Params p);

// Hands a block's result to the first of its cluster, which gets the joined one. Says whether this is that block.
INLINE bool join_cluster(int part, REAL& sum, REAL& largest, REAL& total) {
  __shared__ REAL parts[CLUSTER][COLS + 2];
  // The first block's memory exists only once it has started.
  asm volatile("barrier.cluster.wait;" ::: "memory");
  REAL* mine;
  asm("mapa.u64 %0, %1, 0;" : "=l"(mine) : "l"(parts[part]));
  if (threadIdx.x < COLS) mine[threadIdx.x] = sum;
  if (threadIdx.x == 0) mine[COLS] = largest, mine[COLS + 1] = total;
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  if (part) return false;
  sum = total = 0;
#pragma unroll
  for (int i = 1; i < CLUSTER; i++) largest = fmax(largest, parts[i][COLS]);
#pragma unroll
  for (int i = 0; i < CLUSTER; i++) {
    const REAL share = weight_of(parts[i][COLS], largest);
    total += share * parts[i][COLS + 1], sum += share * parts[i][threadIdx.x % COLS];
  }
  return true;
}
#endif

KERNEL(THREADS, BLOCKS) {
  const Job job(p);
  const i64 end = job.seen(job.row(ROWS - 1)), start = job.part * TEAMS * UNROLL;
  // One block is done with so few keys sooner than a cluster could join.
  const bool alone = CLUSTER > 1 && end <= ALONE_KEYS;
  if (alone && job.part) return;
#if CLUSTER > 1
  if (!alone) asm volatile("barrier.cluster.arrive.relaxed;");
#endif
  if (SPLIT && start >= end) {
    const REAL zero = 0;
    for (int i = threadIdx.x; i < ROWS * VALUE_WIDTH; i += THREADS)
      Result(job, i / VALUE_WIDTH, LOWEST, 0).write<1>(i % VALUE_WIDTH, &zero);
    return;
  }

  const int team = threadIdx.x / LANES, lane = threadIdx.x % LANES, warp = threadIdx.x / 32;
  const REAL scale = p.alpha;
  Row rows[ROWS];
  i64 seen[ROWS];
  REAL q[ROWS][HELD], sums[ROWS][HELD] = {}, largest[ROWS], total[ROWS] = {};
#pragma unroll
  for (int r = 0; r < ROWS; r++) rows[r] = job.row(r), seen[r] = job.seen(rows[r]), largest[r] = LOWEST;
  with_pointer<REAL>(p, Q, [&](auto* data) {
#pragma unroll
    for (int r = 0; r < ROWS; r++)
#pragma unroll
      for (int i = 0; i < HELD; i++)
        q[r][i] = column(lane, i) < WIDTH ? widen(data[job.index(Q, rows[r], column(lane, i))]) : 0;
  });

  for (i64 first = start; first < end; first += (alone ? 1 : p.code) * TEAMS * UNROLL) {
    Pack<K_TYPE, RUN> k[UNROLL][RUNS];
    Pack<V_TYPE, RUN> v[UNROLL][RUNS];
    // Keys past the end may hold anything, so the last one stands in.
#pragma unroll
    for (int u = 0; u < UNROLL; u++) fetch<K_TYPE, WIDTH>(job, K, min(first + u * TEAMS + team, end - 1), lane, k[u]);
#pragma unroll
    for (int u = 0; u < UNROLL; u++)
      fetch<V_TYPE, VALUE_WIDTH>(job, V, min(first + u * TEAMS + team, end - 1), lane, v[u]);

#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      REAL scores[UNROLL];
      const REAL before = largest[r];
#pragma unroll
      for (int u = 0; u < UNROLL; u++) {
        REAL product = 0;
#pragma unroll
        for (int i = 0; i < HELD; i++) product += q[r][i] * widen(k[u][i / RUN].at[i % RUN]);
#pragma unroll
        for (int step = 1; step < LANES; step *= 2) product += __shfl_xor_sync(~0u, product, step);
        const i64 key = first + u * TEAMS + team;
        scores[u] = key < seen[r] ? job.masked(rows[r], key, product * scale) : HIDDEN;
        largest[r] = fmax(largest[r], scores[u]);
      }
      const REAL shrink = weight_of(before, largest[r]);
      total[r] *= shrink;
#pragma unroll
      for (int i = 0; i < HELD; i++) sums[r][i] *= shrink;
#pragma unroll
      for (int u = 0; u < UNROLL; u++) {
        const REAL weight = weight_of(scores[u], largest[r]);
        total[r] += weight;
#pragma unroll
        for (int i = 0; i < HELD; i++) sums[r][i] += weight * widen(v[u][i / RUN].at[i % RUN]);
      }
    }
  }

  // The teams of a warp join by shuffles, and the warps through shared memory.
  __shared__ REAL warp_sums[WARPS][COLS], warp_largest[WARPS], warp_total[WARPS];
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    const REAL before = largest[r];
#pragma unroll
    for (int step = LANES; step < 32; step *= 2) largest[r] = fmax(largest[r], __shfl_xor_sync(~0u, largest[r], step));
    const REAL shrink = weight_of(before, largest[r]);
    const auto over_teams = [&](REAL x) {
      x *= shrink;
#pragma unroll
      for (int step = LANES; step < 32; step *= 2) x += __shfl_xor_sync(~0u, x, step);
      return x;
    };
    total[r] = over_teams(total[r]);
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      if (r + run) __syncthreads();
#pragma unroll
      for (int i = 0; i < RUN; i++) {
        const REAL sum = over_teams(sums[r][run * RUN + i]);
        if (threadIdx.x % 32 < LANES) warp_sums[warp][lane * RUN + i] = sum;
      }
      if (threadIdx.x % 32 == 0) warp_largest[warp] = largest[r], warp_total[warp] = total[r];
      __syncthreads();
      REAL top = LOWEST, weights = 0, sum = 0;
#pragma unroll
      for (int w = 0; w < WARPS; w++) top = fmax(top, warp_largest[w]);
#pragma unroll
      for (int w = 0; w < WARPS; w++) {
        const REAL share = weight_of(warp_largest[w], top);
        weights += share * warp_total[w], sum += share * warp_sums[w][threadIdx.x % COLS];
      }
#if CLUSTER > 1
      if (!alone && !join_cluster(job.part, sum, top, weights)) return;
#endif
      if (threadIdx.x < COLS) Result(job, r, top, weights).write<1>(run * COLS + threadIdx.x, &sum);
    }
  }
}
