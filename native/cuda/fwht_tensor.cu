// The transform by kron(base, Sylvester) of dense rows, in one pass, with the base on tensor cores (sm_80 on).
//
// A row is ORDER runs of 2^RUN_BITS points. A block lays ROWS rows side by side as one matrix in shared memory, with a
// column for each point of each row. Warps multiply it by the base, and do the butterflies within the runs on their
// float32 sums. Nothing is rounded on the way in: ±1 is exact in a half type, and a float32 is the sum of three bfloat16.
//
// SECOND        the base's signs, as `fragments` in backends/cuda/lower_base.py packs them
// DOWN, ACROSS  a warp's share at a time, in squares of 16 × 16. It is at least as wide as a run
// BASE_ALONE    if set, the last two axes hold columns and the base's points, at any strides. A block's one "run" is
//               a stretch of the columns, and takes no butterflies
// SIGNS         as in fwht_rows.cu, and so is PREFETCH
#include "fwht.cuh"

constexpr int RUN = 1 << RUN_BITS, N = ORDER * RUN, TILE = ROWS * N, COLUMNS = ROWS * RUN;
constexpr int STEPS = (ORDER + 15) / 16, DEPTH = 16 * STEPS, WORDS = (STEPS + 3) / 4;
// Elements that are loaded or stored together.
constexpr int UNIT = RUN < 4 ? RUN : 4;

template <class T> struct Terms { using Half = T; };
template <> struct Terms<float> { using Half = bfloat16; };
using Half = Terms<X_TYPE>::Half;
constexpr int TERMS = sizeof(X_TYPE) == 4 ? 3 : 1;

// A strip of 16 columns is two stacks of lines of 8 halves, as ldmatrix reads them. Pairs of columns alternate between
// the stacks, which leaves each thread with the sums of four neighbours. PADDING spreads the strips over the banks.
constexpr int STRIP = 2 * DEPTH + PADDING, PLANE = COLUMNS / 16 * STRIP;
INLINE int half_at(int depth, int column) {
  return (column / 16 * STRIP + (column >> 1 & 1) * DEPTH + depth) * 8 + (column >> 2 & 3) * 2 + (column & 1);
}

// With BASE_ALONE a tile's `length` counts its columns, and else its elements.
INLINE bool exists(u32 index, int length) { return BASE_ALONE ? index < TILE && index % RUN < length : index < length; }

INLINE auto offset_of(const Params& p, int role, u32 index) {
  if constexpr (BASE_ALONE) return index / RUN * p.operand[role].step[AXES - 1] + index % RUN;
  else return index;
}

INLINE u32 ones(float16) { return 0x3c003c00; }
INLINE u32 ones(bfloat16) { return 0x3f803f80; }

#define MULTIPLY(type, name)                                                                                  \
  INLINE void multiply(type, float& c0, float& c1, float& c2, float& c3, const u32* a, const u32* b) {        \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "    \
        "{%8, %9}, {%0, %1, %2, %3};"                                                                         \
        : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                                                              \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                                  \
  }
MULTIPLY(float16, "f16")
MULTIPLY(bfloat16, "bf16")

// Puts a UNIT into each plane. Each term of a float32 is the leading bits of what the terms before it left.
INLINE void stage(unsigned short* planes, int at, Pack<X_TYPE, UNIT> given) {
  float rest[UNIT];
#pragma unroll
  for (int term = 0; term < TERMS; term++) {
    u32 bits[4];
#pragma unroll
    for (int i = 0; i < UNIT; i++) {
      if constexpr (TERMS == 1) {
        bits[i] = (const unsigned short&)given.at[i] << 16;
      } else {
        const float value = term ? rest[i] : widen(given.at[i]);
        bits[i] = __float_as_uint(value);
        const float leading = __uint_as_float(bits[i] & 0xffff0000);
        // An infinity leaves 0, and not NaN.
        rest[i] = !term && value == leading ? 0 : value - leading;
      }
    }
    unsigned short* first = planes + term * PLANE * 8 + at;
    if constexpr (UNIT == 1) *first = bits[0] >> 16;
#pragma unroll
    for (int i = 0; i + 1 < UNIT; i += 2) *(u32*)(first + i * DEPTH * 4) = __byte_perm(bits[i], bits[i + 1], 0x7632);
  }
}

INLINE void load_tile(const Params& p, unsigned short* planes, const X_TYPE* x, int length, u32 phase) {
  constexpr int TURNS = (TILE / UNIT + THREADS - 1) / THREADS, ROUNDS = (TURNS + 11) / 12;
  constexpr int IN_FLIGHT = (TURNS + ROUNDS - 1) / ROUNDS;
#pragma unroll 1
  for (u32 first = threadIdx.x * UNIT; first < (BASE_ALONE ? TILE : length); first += IN_FLIGHT * THREADS * UNIT) {
    Pack<X_TYPE, UNIT> given[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      const u32 index = first + i * THREADS * UNIT;
      given[i] = *(const Pack<X_TYPE, UNIT>*)(x + offset_of(p, FIRST, exists(index, length) ? index : 0));
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      const u32 index = first + i * THREADS * UNIT, row = ROWS == 1 ? 0 : index / N;
      if (!exists(index, length)) continue;
      if constexpr (SIGNS == SIGNS_BEFORE) {
        const auto signs = signs_at<SIGNS_TYPE, UNIT, N>(p, SIGNS, phase + index);
#pragma unroll
        for (int c = 0; c < UNIT; c++) narrow(given[i].at[c], widen(given[i].at[c]) * widen(signs.at[c]));
      }
      stage(planes, half_at(index / RUN - row * ORDER, row * RUN + index % RUN), given[i]);
    }
  }
  // The depths past the base's order are zeros. Columns past the last row hold anything, and are never stored.
  if constexpr (DEPTH > ORDER)
    for (u32 i = threadIdx.x; i < TERMS * COLUMNS / 8 * (DEPTH - ORDER); i += THREADS) {
      const u32 stack = i / (DEPTH - ORDER);
      ((uint4*)planes)[stack / 2 * STRIP + stack % 2 * DEPTH + ORDER + i % (DEPTH - ORDER)] = {0, 0, 0, 0};
    }
}

// For each 8 rows of the base, one of which is the thread's, four columns of each strip.
using Sums = float[2 * DOWN][4 * ACROSS];

// Tensor cores cut their sums off instead of rounding them. With the smallest terms first, that loses next to nothing.
INLINE void multiply_share(Sums& sums, const u32* signs, const uint4* strips) {
  const int lane = threadIdx.x % 32;
  const u32 lines = __cvta_generic_to_shared(strips + lane / 16 * DEPTH + lane % 16);
#pragma unroll 1
  for (int term = TERMS - 1; term >= 0; term--)
#pragma unroll(WORDS <= 6 ? WORDS : 2)
    for (int word = 0; word < WORDS; word++) {
      u32 negative[DOWN];
#pragma unroll
      for (int d = 0; d < DOWN; d++) negative[d] = __ldg(signs + (d * WORDS + word) * 32 + lane);
#pragma unroll
      for (int step = 0; step < 4; step++) {
        if (4 * word + step >= STEPS) break;
        u32 a[DOWN][4];
#pragma unroll
        for (int i = 0; i < 4 * DOWN; i++)
          asm("lop3.b32 %0, %1, 0x80008000, %2, 0xea;"  // (first & second) | third
              : "=r"(a[i / 4][i % 4])
              : "r"(negative[i / 4] << (4 * step + i % 4)), "r"(ones(Half{})));
#pragma unroll
        for (int s = 0; s < ACROSS; s++) {
          u32 b[4];
          asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                       : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                       : "r"(lines + 16 * (term * PLANE + s * STRIP + 16 * (4 * word + step))));
#pragma unroll
          for (int d = 0; d < DOWN; d++)
#pragma unroll
            for (int c = 0; c < 4; c += 2) {
              float *upper = sums[2 * d] + 4 * s + c, *lower = sums[2 * d + 1] + 4 * s + c;
              multiply(Half{}, upper[0], upper[1], lower[0], lower[1], a[d], b + c);
            }
        }
      }
    }
}

// Bits 2 and 3 of a column lie across the lanes, and the others in registers.
INLINE void butterflies(float (&v)[4 * ACROSS]) {
  combine<((RUN - 1) & 3) | (RUN - 1) / 16 * 4>(v);
#pragma unroll
  for (int distance = 1; distance <= 2 && 4 * distance < RUN; distance *= 2) {
    const float sign = threadIdx.x & distance ? -1.0f : 1.0f;
#pragma unroll
    for (int i = 0; i < 4 * ACROSS; i++) v[i] = fmaf(sign, v[i], __shfl_xor_sync(~0u, v[i], distance));
  }
}

INLINE void store_unit(const Params& p, OUT_TYPE* out, u32 index, u32 phase, float* v) {
#pragma unroll
  for (int c = 0; c < UNIT; c++) {
    v[c] *= float(p.alpha);
    if constexpr (SIGNS == SIGNS_AFTER) v[c] *= widen(signs_at<SIGNS_TYPE, UNIT, N>(p, SIGNS, phase + index).at[c]);
    if constexpr (UNIT < 4) narrow(out[index + c], v[c]);
  }
  if constexpr (UNIT == 4) store_vectors<1>(out + offset_of(p, OUT, index), v);
}

KERNEL(THREADS, BLOCKS) {
  extern __shared__ uint4 planes[];
  const i64 start = i64(blockIdx.x) * TILE;
  int length = ROWS == 1 ? TILE : min(p.count - start, i64(TILE));
  const X_TYPE* x = (const X_TYPE*)p.data[FIRST] + p.operand[FIRST].offset + start;
  OUT_TYPE* out = (OUT_TYPE*)p.data[OUT] + p.operand[OUT].offset + start;
  if constexpr (BASE_ALONE) length = find_columns<RUN>(p, x, out);
  const int lane = threadIdx.x % 32;
  i64 periods = start;
  const u32 phase = SIGNS == OUT ? 0 : split(periods, p.depth);

  load_tile(p, (unsigned short*)planes, x, length, phase);
  if (PREFETCH && start + i64(PREFETCH + 1) * TILE <= p.count) prefetch<THREADS>(x + i64(PREFETCH) * TILE, TILE);
  __syncthreads();

  constexpr int BANDS = (STEPS + DOWN - 1) / DOWN, SHARES = BANDS * (COLUMNS / 16 / ACROSS);
#pragma unroll 1
  for (u32 share = threadIdx.x / 32; share < SHARES; share += THREADS / 32) {
    const u32 band = share % BANDS, strip = share / BANDS * ACROSS;
    Sums sums = {};
    multiply_share(sums, (const u32*)p.data[SECOND] + band * DOWN * WORDS * 32, planes + strip * STRIP);
#pragma unroll
    for (int line = 0; line < 2 * DOWN; line++) {
      if constexpr (!BASE_ALONE) butterflies(sums[line]);
      const u32 run = 16 * DOWN * band + 8 * line + lane / 4;
#pragma unroll
      for (int i = 0; i < 4 * ACROSS; i += UNIT) {
        const u32 column = 16 * (strip + i / 4) + lane % 4 * 4 + i % 4;
        const u32 index = column / RUN * N + run * RUN + column % RUN;
        if (run < ORDER && exists(index, length)) store_unit(p, out, index, phase, sums[line] + i);
      }
    }
  }
}
