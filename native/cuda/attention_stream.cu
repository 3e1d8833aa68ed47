// Attention for few rows, whose time goes into reading the keys and values once.
//
// A team of LANES threads shares a key, each with runs of eight of it. Each team takes its own keys and keeps a softmax
// of its own, so no thread waits for another warp until the end joins the teams.
// VECTORS  whether the runs of K and V are whole, contiguous and aligned
#include "attention.cuh"

constexpr int RUN = 8, WIDEST = WIDTH > VALUE_WIDTH ? WIDTH : VALUE_WIDTH;
constexpr int LANES = WIDEST <= 32 ? 4 : WIDEST <= 64 ? 8 : WIDEST <= 128 ? 16 : 32;
constexpr int TEAMS = THREADS / LANES, WARPS = THREADS / 32;
constexpr int RUNS = (WIDEST + RUN * LANES - 1) / (RUN * LANES), HELD = RUN * RUNS;
// The keys whose loads a team has in flight.
constexpr int UNROLL = RUNS > 1 || sizeof(REAL) == 8 ? 1 : ROWS > 1 && sizeof(K_TYPE) > 2 ? 2 : 4;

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

KERNEL(THREADS, 1) {
  const Job job(p);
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

  const i64 end = seen[ROWS - 1];
  for (i64 first = job.part * TEAMS * UNROLL; first < end; first += p.code * TEAMS * UNROLL) {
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
  constexpr int COLS = RUN * LANES;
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
      if (threadIdx.x >= COLS) continue;
      REAL top = LOWEST, weights = 0, sum = 0;
#pragma unroll
      for (int w = 0; w < WARPS; w++) top = fmax(top, warp_largest[w]);
#pragma unroll
      for (int w = 0; w < WARPS; w++) {
        const REAL share = weight_of(warp_largest[w], top);
        weights += share * warp_total[w], sum += share * warp_sums[w][threadIdx.x];
      }
      job.finish(r, run * COLS + threadIdx.x, sum, top, weights);
    }
  }
}
