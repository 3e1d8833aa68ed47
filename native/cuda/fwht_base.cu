// The transform by kron(base, Sylvester) in one pass. A row is ORDER runs of 2^RUN_BITS elements, and a block takes
// ROWS rows. Threads mix the runs by the base on their way into shared memory, and rounds of butterflies within the
// runs follow.
//
// BASE         for each row of the matrix, a mask of its negative entries. ORDER is a multiple of 4
// COLUMN_BITS  0 for dense rows. Otherwise the last two axes hold contiguous columns and the points, at any strides, and
//              this many of the lowest bits of a place in a run count columns
// ROUNDS       for each round, how many bits of the index of a four-float vector it takes, from the lowest on
// SIGNS        as in fwht_rows.cu, and so is PREFETCH
#include "fwht.cuh"

constexpr int RUN = 1 << RUN_BITS, N = ORDER * RUN, TILE = ROWS * N, COLUMNS = 1 << COLUMN_BITS;
constexpr int rounds[] = {ROUNDS};

// It is linear over indices that share no bit of the column.
INLINE auto offset_of(const Params& p, int role, int index) {
  if constexpr (COLUMN_BITS) return (index >> COLUMN_BITS) * p.operand[role].step[AXES - 1] + index % COLUMNS;
  else return index;
}

// The four inputs of a group give eight sums, up to their sign, and those serve every row of the base.
INLINE void mix(const float (&x)[ORDER], float (&y)[ORDER]) {
  constexpr unsigned long long base[] = {BASE};
#pragma unroll
  for (int g = 0; g < ORDER; g += 4) {
    const float left[] = {x[g] + x[g + 1], x[g] - x[g + 1]}, right[] = {x[g + 2] + x[g + 3], x[g + 2] - x[g + 3]};
#pragma unroll
    for (int i = 0; i < ORDER; i++) {
      const bool flip = base[i] >> g & 1;
      const u32 minus = (flip ? ~base[i] : base[i]) >> g;
      const float a = left[minus >> 1 & 1], b = right[(minus >> 2 ^ minus >> 3) & 1], sum = minus & 4 ? a - b : a + b;
      y[i] = g ? (flip ? y[i] - sum : y[i] + sum) : (flip ? -sum : sum);
    }
  }
}

template <int ROUND, int LOW>
INLINE void rounds_from(const Params& p, float4* tile, OUT_TYPE* out, int length, int columns, u32 phase) {
  constexpr int BITS = rounds[ROUND];
  constexpr bool LAST = ROUND + 1 == sizeof(rounds) / sizeof(int);
  const float scale = p.alpha;
  __syncthreads();
#pragma unroll 1
  for (int item = threadIdx.x; item < length >> (2 + BITS); item += THREADS) {
    const u32 first = (item >> LOW << (LOW + BITS)) | (item & ((1 << LOW) - 1));
    if (COLUMN_BITS && 4 * first % COLUMNS >= columns) continue;
    float v[4 << BITS];
#pragma unroll
    for (int i = 0; i < 1 << BITS; i++) {
      const float4 read = tile[slot(first) ^ slot(i << LOW)];
      v[4 * i] = read.x, v[4 * i + 1] = read.y, v[4 * i + 2] = read.z, v[4 * i + 3] = read.w;
    }
    combine<((1 << BITS) - 1) * 4 + (ROUND || COLUMN_BITS ? 0 : 3)>(v);
#pragma unroll
    for (int i = 0; i < 1 << BITS; i++) {
      if constexpr (LAST) {
        const int index = 4 * (first + (i << LOW));
#pragma unroll
        for (int c = 0; c < 4; c++) {
          v[4 * i + c] *= scale;
          if constexpr (SIGNS == SIGNS_AFTER)
            v[4 * i + c] *= widen(signs_at<SIGNS_TYPE, 4, N>(p, SIGNS, phase + index).at[c]);
        }
        store_vectors<1>(out + offset_of(p, OUT, 4 * first) + offset_of(p, OUT, 4 * i << LOW), v + 4 * i);
      } else {
        tile[slot(first) ^ slot(i << LOW)] = {v[4 * i], v[4 * i + 1], v[4 * i + 2], v[4 * i + 3]};
      }
    }
  }
  if constexpr (!LAST) rounds_from<ROUND + 1, LOW + BITS>(p, tile, out, length, columns, phase);
}

KERNEL(THREADS, BLOCKS) {
  extern __shared__ float4 tile[];
  const i64 start = i64(blockIdx.x) * TILE;
  const int length = COLUMN_BITS ? TILE : min(p.count - start, i64(TILE));
  const X_TYPE* x = (const X_TYPE*)p.data[FIRST] + p.operand[FIRST].offset + start;
  OUT_TYPE* out = (OUT_TYPE*)p.data[OUT] + p.operand[OUT].offset + start;
  const int columns = COLUMN_BITS ? find_columns<COLUMNS>(p, x, out) : 0;
  i64 periods = start;
  const u32 phase = SIGNS == OUT ? 0 : split(periods, p.depth);
  if (PREFETCH && start + i64(PREFETCH + 1) * TILE <= p.count) prefetch<THREADS>(x + i64(PREFETCH) * TILE, TILE);

  // A thread takes two neighbouring points of every run of a row.
#pragma unroll 1
  for (int pair = threadIdx.x; pair < length / (2 * ORDER); pair += THREADS) {
    const int first = pair / (RUN / 2) * N + pair % (RUN / 2) * 2;
    if (COLUMN_BITS && first % COLUMNS >= columns) continue;
    const X_TYPE* mine = x + offset_of(p, FIRST, first);
    Pack<X_TYPE, 2> given[ORDER];
#pragma unroll
    for (int j = 0; j < ORDER; j++) given[j] = *(const Pack<X_TYPE, 2>*)(mine + offset_of(p, FIRST, j * RUN));
    float mixed[2][ORDER];
#pragma unroll
    for (int c = 0; c < 2; c++) {
      float column[ORDER];
#pragma unroll
      for (int j = 0; j < ORDER; j++) {
        column[j] = widen(given[j].at[c]);
        if constexpr (SIGNS == SIGNS_BEFORE)
          column[j] *= widen(signs_at<SIGNS_TYPE, 2, N>(p, SIGNS, phase + first + j * RUN).at[c]);
      }
      mix(column, mixed[c]);
    }
    // With one row to a block, a run's number and a point's share no bit, and the slots are found with one XOR.
#pragma unroll
    for (int i = 0; i < ORDER; i++) {
      const u32 at = ROWS == 1 ? slot(first / 4) ^ slot(i * RUN / 4) : slot((first + i * RUN) / 4);
      ((float2*)(tile + at))[pair & 1] = {mixed[0][i], mixed[1][i]};
    }
  }
  rounds_from<0, COLUMN_BITS ? COLUMN_BITS - 2 : 0>(p, tile, out, length, columns, phase);
}
