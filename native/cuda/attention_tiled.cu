// Attention for many rows in float32 arithmetic, from operands of any dtype and strides.
//
// The queries stay in shared memory, and tiles of 32 keys and values pass through it. A team of eight threads owns OWN
// rows. Each of its threads has four of their scores, and every eighth run of four of their sums.
// VECTORS  whether the runs of K and V are whole, contiguous and aligned
#include "attention.cuh"

constexpr int KEYS = 32, LANES = 8, TEAMS = THREADS / LANES, OWN = ROWS / TEAMS;
constexpr int RUNS = (WIDTH + 3) / 4, VALUE_RUNS = (VALUE_WIDTH + 3) / 4, OWN_RUNS = (VALUE_RUNS + LANES - 1) / LANES;
// Odd pitches put the rows on different memory banks.
constexpr int PITCH = RUNS | 1, VALUE_PITCH = OWN_RUNS * LANES, WEIGHT_PITCH = LANES + 1;
using Run = Pack<float, 4>;

// This thread's runs of a tile of keys or values, on their way from global to shared memory.
template <class T, int width, int role>
struct Transit {
  static constexpr int PER_KEY = (width + 3) / 4, COUNT = (KEYS * PER_KEY + THREADS - 1) / THREADS;
  Pack<T, 4> runs[COUNT];

  INLINE void fetch(const Job& job, i64 first, i64 end) {
    const i64* step = job.p.operand[role].step;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const int key = (i * THREADS + threadIdx.x) / PER_KEY, col = (i * THREADS + threadIdx.x) % PER_KEY * 4;
      const T* line = (const T*)job.p.data[role] + job.place.at[role] + (first + key) * step[TOKEN];
      runs[i] = {};
      if (key >= KEYS || first + key >= end) continue;
      if (VECTORS) runs[i] = as_run(line + col);
#pragma unroll
      for (int j = 0; j < 4; j++)
        if (!VECTORS && col + j < width) runs[i].at[j] = line[(col + j) * step[COL]];
    }
  }

  INLINE void stash(Run* tile, int pitch) const {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const int key = (i * THREADS + threadIdx.x) / PER_KEY, run = (i * THREADS + threadIdx.x) % PER_KEY;
      const T* x = runs[i].at;
      if (key < KEYS) tile[key * pitch + run] = {widen(x[0]), widen(x[1]), widen(x[2]), widen(x[3])};
    }
  }
};

KERNEL(THREADS, BLOCKS) {
  extern __shared__ Run queries[];
  Run *keys = queries + ROWS * PITCH, *values = keys + KEYS * PITCH, *weights = values + KEYS * VALUE_PITCH;
  const Job job(p);
  // Neighbouring threads share their keys, and those two apart their queries. Both then take half the time to read.
  const int team = threadIdx.x / 16 * 2 + threadIdx.x % 2, lane = threadIdx.x / 2 % LANES;
  const i64 end = job.seen(job.row(ROWS - 1)), seen_by_all = job.seen(job.row(0));
  const float scale = p.alpha;
  Transit<K_TYPE, WIDTH, K> next_keys;
  Transit<V_TYPE, VALUE_WIDTH, V> next_values;
  next_keys.fetch(job, job.part * KEYS, end), next_values.fetch(job, job.part * KEYS, end);

  float sums[OWN][OWN_RUNS][4] = {}, largest[OWN], total[OWN] = {};
  with_pointer<float>(p, Q, [&](auto* data) {
#pragma unroll
    for (int r = 0; r < OWN; r++) {
      const auto* query = data + job.index(Q, job.row(r * TEAMS + team), 0);
      float* line = queries[(r * TEAMS + team) * PITCH].at;
#pragma unroll 8
      for (int col = lane; col < 4 * RUNS; col += LANES)
        line[col] = col < WIDTH ? widen(query[col * p.operand[Q].step[COL]]) : 0;
    }
  });
#pragma unroll
  for (int r = 0; r < OWN; r++) largest[r] = LOWEST;

  for (i64 first = job.part * KEYS; first < end; first += p.code * KEYS) {
    __syncthreads();
    next_keys.stash(keys, PITCH), next_values.stash(values, VALUE_PITCH);
    __syncthreads();
    next_keys.fetch(job, first + p.code * KEYS, end), next_values.fetch(job, first + p.code * KEYS, end);

    Run scores[OWN] = {};
#pragma unroll 4
    for (int run = 0; run < RUNS; run++) {
      Run k[4];
#pragma unroll
      for (int j = 0; j < 4; j++) k[j] = keys[(j * LANES + lane) * PITCH + run];
#pragma unroll
      for (int r = 0; r < OWN; r++) {
        const Run q = queries[(r * TEAMS + team) * PITCH + run];
#pragma unroll
        for (int i = 0; i < 16; i++) scores[r].at[i % 4] += q.at[i / 4] * k[i % 4].at[i / 4];
      }
    }

#pragma unroll
    for (int r = 0; r < OWN; r++) {
      float* score = scores[r].at;
#pragma unroll
      for (int j = 0; j < 4; j++) score[j] = __fmul_rn(score[j], scale);
      if (MASK != NONE || first + KEYS > seen_by_all) {
        const Row row = job.row(r * TEAMS + team);
#pragma unroll
        for (int j = 0; j < 4; j++) {
          const i64 key = first + j * LANES + lane;
          score[j] = key < job.seen(row) ? job.masked(row, key, score[j]) : HIDDEN;
        }
      }
      float top = fmaxf(fmaxf(fmaxf(score[0], score[1]), fmaxf(score[2], score[3])), largest[r]);
#pragma unroll
      for (int step = 2; step <= LANES; step *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, step));
      const float shrink = weight_of(largest[r], top);
      largest[r] = top, total[r] *= shrink;
#pragma unroll
      for (int j = 0; j < 4; j++) total[r] += score[j] = weight_of(score[j], top);
#pragma unroll
      for (int i = 0; i < 4 * OWN_RUNS; i++) sums[r][i / 4][i % 4] *= shrink;
      weights[(r * TEAMS + team) * WEIGHT_PITCH + lane] = scores[r];
    }
    __syncwarp();

#pragma unroll 2
    for (int from = 0; from < LANES; from++) {
#pragma unroll
      for (int r = 0; r < OWN; r++) scores[r] = weights[(r * TEAMS + team) * WEIGHT_PITCH + from];
#pragma unroll
      for (int j = 0; j < 4; j++)
#pragma unroll
        for (int run = 0; run < OWN_RUNS; run++) {
          const Run v = values[(j * LANES + from) * VALUE_PITCH + run * LANES + lane];
#pragma unroll
          for (int i = 0; i < 4 * OWN; i++) sums[i / 4][run][i % 4] += scores[i / 4].at[j] * v.at[i % 4];
        }
    }
  }

#pragma unroll
  for (int r = 0; r < OWN; r++) {
#pragma unroll
    for (int step = 2; step <= LANES; step *= 2) total[r] += __shfl_xor_sync(~0u, total[r], step);
    const Result result(job, r * TEAMS + team, largest[r], total[r]);
#pragma unroll
    for (int run = 0; run < OWN_RUNS; run++) result.write<4>(4 * (run * LANES + lane), sums[r][run]);
  }
}
