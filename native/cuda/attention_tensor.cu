// Attention for many rows on tensor cores, from sm_80 on. Q, K and V have the half type T, in aligned runs of eight.
//
// Each warp owns BANDS bands of 16 rows, and keeps their scores and sums in registers, where the scores of one
// instruction already lie as the next one wants its weights. Tiles of KEYS keys and values pass through shared memory,
// and the next pair is copied while this one is used.
#include "attention.cuh"

constexpr int THREADS = 32 * WARPS, BANDS = ROWS / WARPS / 16;
constexpr int DEPTHS = (WIDTH + 15) / 16, VALUE_DEPTHS = (VALUE_WIDTH + 15) / 16;
// In runs of 16 bytes. The odd one puts the rows of a matrix on different memory banks.
constexpr int PITCH = 2 * DEPTHS + 1, VALUE_PITCH = 2 * VALUE_DEPTHS + 1;
constexpr int STAGE = KEYS * (PITCH + VALUE_PITCH);
// Scores are held times this, so that a weight is a plain power of two. A mask's lowest float would overflow.
constexpr float UNIT = MASK == ADDITIVE ? 1 : LOG2_E;

INLINE float weight(float score, float largest) { return power_of_two((score - largest) * (LOG2_E / UNIT)); }

#define MULTIPLY(half, name)                                                                                      \
  INLINE void multiply(half, float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {                                  \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "     \
        "{%0,%1,%2,%3};"                                                                                          \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                          \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                                          \
  }
MULTIPLY(float16, "f16")
MULTIPLY(bfloat16, "bf16")

// Four matrices of 8×8. Each thread names one row of them, as a run of shared memory.
template <bool TRANSPOSED>
INLINE void load_matrices(u32 (&m)[4], u32 address) {
  if (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address) : "memory");
}

// A run that does not exist is not read, and becomes zeros.
INLINE void start_copy(u32 to, const T* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(exists ? 16 : 0) : "memory");
}

// Starts to copy a tile of keys or values, of which `count` exist.
template <int width, int pitch>
INLINE void start_tile(u32 to, const T* from, i64 step, int count) {
  constexpr int LANES = pitch <= 9 ? 8 : pitch <= 17 ? 16 : 32, LINES = THREADS / LANES;
  const int line = threadIdx.x / LANES, run = threadIdx.x % LANES;
  if (run >= pitch - 1) return;
  from += line * step + 8 * run;
#pragma unroll
  for (int i = 0; i < KEYS; i += LINES, from += LINES * step)
    start_copy(to + 16 * ((line + i) * pitch + run), from, line + i < count && 8 * run < width);
}

KERNEL(THREADS, BLOCKS) {
  extern __shared__ uint4 memory[];
  const Job job(p);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const u32 queries = __cvta_generic_to_shared(memory), stages = queries + 16 * ROWS * PITCH;
  const i64 k_step = p.operand[K].step[TOKEN], v_step = p.operand[V].step[TOKEN];
  const int end = job.seen(job.row(ROWS - 1)), stride = p.code * KEYS;
  const auto start_stage = [&](int stage, int first) {
    if (first >= end) return;
    const u32 to = stages + 16 * stage * STAGE;
    start_tile<WIDTH, PITCH>(to, (const T*)p.data[K] + job.place.at[K] + first * k_step, k_step, end - first);
    const T* values = (const T*)p.data[V] + job.place.at[V] + first * v_step;
    start_tile<VALUE_WIDTH, VALUE_PITCH>(to + 16 * KEYS * PITCH, values, v_step, end - first);
  };

  start_stage(0, job.part * KEYS);
  for (int i = threadIdx.x / 2; i < ROWS; i += THREADS / 2) {
    const T* query = (const T*)p.data[Q] + job.index(Q, job.row(i), 0);
#pragma unroll
    for (int depth = 0; depth < DEPTHS; depth++) {
      const int run = 2 * depth + threadIdx.x % 2;
      start_copy(queries + 16 * (i * PITCH + run), query + 8 * run, 8 * run < WIDTH);
    }
  }

  // A thread holds two rows of each band, eight apart, and two neighbouring columns of every eight.
  const int warp_row = warp * 16 * BANDS;
  const auto own_row = [&](int band, int half) { return warp_row + 16 * band + 8 * half + lane / 4; };
  const int seen_by_all = job.seen(job.row(warp_row)), seen_by_any = job.seen(job.row(warp_row + 16 * BANDS - 1));
  const u32 own_queries = queries + 16 * ((warp_row + lane % 16) * PITCH + lane / 16);
  const float scale = float(p.alpha) * UNIT;
  float sums[BANDS][2 * VALUE_DEPTHS][4] = {}, largest[BANDS][2], total[BANDS][2] = {};
#pragma unroll
  for (int band = 0; band < BANDS; band++) largest[band][0] = largest[band][1] = LOWEST;

  for (int first = job.part * KEYS, stage = 0; first < end; first += stride, stage ^= 1) {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    start_stage(stage ^ 1, first + stride);
    if (first >= seen_by_any) continue;
    const u32 keys = stages + 16 * stage * STAGE, values = keys + 16 * KEYS * PITCH;

    float scores[BANDS][KEYS / 8][4] = {};
#pragma unroll
    for (int depth = 0; depth < DEPTHS; depth++) {
      u32 q[BANDS][4], k[4];
#pragma unroll
      for (int band = 0; band < BANDS; band++)
        load_matrices<false>(q[band], own_queries + 16 * (16 * band * PITCH + 2 * depth));
#pragma unroll
      for (int j = 0; j < KEYS / 16; j++) {
        load_matrices<false>(k, keys + 16 * ((16 * j + lane / 16 * 8 + lane % 8) * PITCH + 2 * depth + lane / 8 % 2));
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
          multiply(T{}, scores[band][2 * j], q[band], k[0], k[1]);
          multiply(T{}, scores[band][2 * j + 1], q[band], k[2], k[3]);
        }
      }
    }

    const auto each_score = [&](int band, int half, auto use) {
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) use(scores[band][i / 2][2 * half + i % 2], i / 2 * 8 + i % 2);
    };
#pragma unroll
    for (int r = 0; r < 2 * BANDS; r++)
      each_score(r / 2, r % 2, [&](float& score, int) { score = __fmul_rn(score, scale); });
    if (MASK != NONE || first + KEYS > seen_by_all) {
#pragma unroll
      for (int r = 0; r < 2 * BANDS; r++) {
        const Row row = job.row(own_row(r / 2, r % 2));
        const int own_key = first + lane % 4 * 2, left = job.seen(row) - own_key;
        each_score(r / 2, r % 2, [&](float& score, int key) {
          score = key < left ? job.masked(row, own_key + key, score) : HIDDEN;
        });
      }
    }

#pragma unroll
    for (int r = 0; r < 2 * BANDS; r++) {
      const int band = r / 2, half = r % 2;
      float top = largest[band][half], added = 0;
      each_score(band, half, [&](float score, int) { top = fmaxf(top, score); });
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
      const float shrink = weight(largest[band][half], top);
      each_score(band, half, [&](float& score, int) { added += score = weight(score, top); });
      largest[band][half] = top;
      total[band][half] = total[band][half] * shrink + added;
#pragma unroll
      for (int i = 0; i < 4 * VALUE_DEPTHS; i++) sums[band][i / 2][2 * half + i % 2] *= shrink;
    }

#pragma unroll
    for (int j = 0; j < KEYS / 16; j++) {
      u32 weights[BANDS][4], v[4];
#pragma unroll
      for (int band = 0; band < BANDS; band++)
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const float* pair = scores[band][2 * j + i / 2] + i % 2 * 2;
          weights[band][i] = pack(T{}, pair[0], pair[1]);
        }
#pragma unroll
      for (int col = 0; col < VALUE_DEPTHS; col++) {
        load_matrices<true>(v, values + 16 * ((16 * j + lane % 16) * VALUE_PITCH + 2 * col + lane / 16));
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
          multiply(T{}, sums[band][2 * col], weights[band], v[0], v[1]);
          multiply(T{}, sums[band][2 * col + 1], weights[band], v[2], v[3]);
        }
      }
    }
  }
  // A block that had no keys must not end while its queries are on their way.
  asm volatile("cp.async.wait_all;" ::: "memory");

#pragma unroll
  for (int r = 0; r < 2 * BANDS; r++) {
    const int band = r / 2, half = r % 2;
    float weights = total[band][half];
    weights += __shfl_xor_sync(~0u, weights, 1);
    weights += __shfl_xor_sync(~0u, weights, 2);
    const Result result(job, own_row(band, half), largest[band][half] / UNIT, weights);
#pragma unroll
    for (int i = 0; i < VALUE_WIDTH / 8; i++) result.write<2>(8 * i + lane % 4 * 2, sums[band][i] + 2 * half);
  }
}
