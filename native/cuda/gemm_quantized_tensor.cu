// x times a packed weight, on tensor cores. Codes and x stream through STAGES buffers of shared memory.
//
// The levels are the instruction's operand of 16 lines, exactly, and x is its operand of 8. A sum does not care in
// which order it meets k, so each of a line's four lanes takes a quarter of a PIECE: 16, 32 or 64 depths that lie in
// one group. The piece's sums are then scaled in float32.
//
// WIDTH, HEIGHT      a warp does 16 × WIDTH columns and 8 × HEIGHT lines of x
// ACROSS, DOWN, DEEP the block's warps along the columns, the lines and k. Each takes SPAN depths of a stage
// OPERAND            float16, bfloat16, or with INTEGERS, int8 codes
// TERMS              the lines that add up to a row of x: 1, or 3 for float32
// RESIDENT           0, or the number of rows of X_TYPE that the block itself scales, rotates and splits into terms
// GROUP_PIECES       the pieces in a group
// UNBROKEN           whether integer sums run over the whole row before they are scaled
// ROW_SCALES         whether x has a scale for each row. Otherwise codes have one for each group
// *_STRIDE           the bytes from line to line in shared memory. lower_packed.py keeps lanes on different banks
#include "decoder.cuh"
#include "epilogue.cuh"
#include "octets.cuh"
#include "staging.cuh"

constexpr int X_SCALES = SIXTH;
constexpr int THREADS = 32 * ACROSS * DOWN * DEEP, COLS = 16 * WIDTH * ACROSS, LINES = 8 * HEIGHT * DOWN;
constexpr int ROWS = RESIDENT ? RESIDENT : LINES / TERMS, DEPTH = SPAN * DEEP, PIECES = DEPTH / PIECE;
constexpr int X_BYTES = sizeof(OPERAND), TURNS = PIECE * X_BYTES / 32;  // An instruction takes 32 bytes of a line.
constexpr bool GROUP_SCALES = INTEGERS && !ROW_SCALES;

// The block's shared memory, in order. The partial sums at the end reuse it.
constexpr int LOW_PANEL = COLS * LOW_STRIDE, HIGH_PANEL = COLS * HIGH_STRIDE, X_PANEL = RESIDENT ? 0 : LINES * X_STRIDE;
constexpr int STAGE_BYTES = LOW_PANEL + HIGH_PANEL + X_PANEL;
struct Shared {
  char stages[STAGES][STAGE_BYTES];
  char resident[RESIDENT * TERMS * X_STRIDE + 16];
  Numbers numbers[UNBROKEN ? 1 : 2 * PIECES][COLS + 4];
  float x_scales[GROUP_SCALES ? 2 * PIECES : 1][LINES + 4];
};
using Partial = float[DEEP][LINES][COLS + 4];
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Partial) <= SHARED_BYTES, "lower_packed.py disagrees");

#if INTEGERS
using Dot = int;
constexpr float UNSCALE = 1.0f / (1 << LEVEL_SHIFT);
// Added to the bits of 1.5 · 2^23, a piece's sum needs no conversion, which would run at a quarter of the rate.
constexpr Dot NOTHING = UNBROKEN ? 0 : 0x4b400000;
INLINE float value_of(Dot dot) { return __int_as_float(dot) - 12582912.0f; }
INLINE u32 ones() { return EACH_BYTE << LEVEL_SHIFT; }
INLINE u32 levels_of(const Decoder<true>& decoder, const Unit& unit, int word) {
  // Words that are used as they were loaded would be moved into place again for every instruction.
  return decoder.level_bytes(unit, word) ^ (BITS == 8 ? decoder.zero : 0);
}
#define MMA "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
#define DOT "+r"
#else
using Dot = float;
constexpr float UNSCALE = 1 << -Halves<OPERAND>::STEP;
constexpr Dot NOTHING = 0;
INLINE float value_of(Dot dot) { return dot; }
INLINE u32 ones() { return Halves<OPERAND>::powers(Halves<OPERAND>::STEP); }
INLINE u32 levels_of(const Decoder<true>& decoder, const Unit& unit, int word) {
  return decoder.level_halves<OPERAND>(unit, word / 2, word % 2);
}
#define MMA "mma.sync.aligned.m16n8k16.row.col.f32." HALF_NAME "." HALF_NAME ".f32"
#define DOT "+f"
#endif

// A lane gets the sums of columns lane / 4 and 8 after it, for lines 2 × (lane % 4) and the next.
INLINE void multiply(Dot (&d)[4], const u32 (&levels)[4], const u32* x) {
  asm(MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : DOT(d[0]), DOT(d[1]), DOT(d[2]), DOT(d[3])
      : "r"(levels[0]), "r"(levels[1]), "r"(levels[2]), "r"(levels[3]), "r"(x[0]), "r"(x[1]));
}

// The scales of a stage's pieces, for COUNT lines. They may not be aligned for a copy, so they wait in registers.
template <class T, int COUNT>
struct Waiting {
  static constexpr int EACH = (COUNT * PIECES + THREADS - 1) / THREADS;
  T held[EACH];

  template <class Fetch>
  INLINE void fetch(int stage, int lines, int groups, Fetch fetch_one) {
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      const u32 index = threadIdx.x + i * THREADS, group = (stage * PIECES + index % PIECES) / GROUP_PIECES;
      held[i] = fetch_one(min(int(index / PIECES), lines - 1) * groups + min(int(group), groups - 1));
    }
  }

  INLINE void store(T (*pieces)[COUNT + 4]) const {
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      const u32 index = threadIdx.x + i * THREADS;
      if (index < COUNT * PIECES) pieces[index % PIECES][index / PIECES] = held[i];
    }
  }
};

// Zeros follow each line to the end of a warp's span.
INLINE void make_resident(const Params& p, int rows, char* lines) {
  for (int row = 0; row < rows; row++)
    for (int first = 8 * threadIdx.x; first / 256 * 256 < p.depth; first += 8 * THREADS) {
      Octet v;
      load_turned<X_TYPE>(p, row, first, v);
      store_terms(lines + row * TERMS * X_STRIDE + 2 * first, X_STRIDE, v);
    }
}

// Adds up the warps along k and the terms of each row, and stores the results.
INLINE void finish_tile(const Params& p, const Partial& partial, i64 row, i64 col, int rows, int cols) {
  constexpr int RUN = ROWS * COLS > 2 * THREADS ? 4 : 1;
  for (int index = RUN * threadIdx.x; index < rows * COLS; index += RUN * THREADS) {
    const int i = index / COLS, j = index % COLS;
    if (j >= cols) continue;
    float y[RUN] = {};
    const float x_scale = ROW_SCALES ? ((const float*)p.data[X_SCALES])[row + i] : 1.0f;
#pragma unroll
    for (int part = 0; part < DEEP * TERMS; part++) {
      const auto run = *(const Pack<float, RUN>*)&partial[part % DEEP][(i + 1) * TERMS - 1 - part / DEEP][j];
#pragma unroll
      for (int r = 0; r < RUN; r++) y[r] += run.at[r];
    }
#pragma unroll
    for (int r = 0; r < RUN; r++) y[r] = y[r] * UNSCALE * x_scale;
    finish_run(p, row + i, col + j, y);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) run(const __grid_constant__ Params p) {
  extern __shared__ uint4 memory[];
  Shared& shared = *(Shared*)memory;
  const int depth = p.depth, units = (depth + 31) / 32, groups = p.count, stages = (depth + DEPTH - 1) / DEPTH;
  i64 tile = blockIdx.x;
  const i64 row = RESIDENT ? 0 : split(tile, (p.size[ROW] + ROWS - 1) / ROWS) * ROWS, col = tile * COLS;
  const int rows = min(p.size[ROW] - row, i64(ROWS)), cols = min(p.size[COL] - col, i64(COLS));
  const int warp = threadIdx.x / 32, quarter = threadIdx.x % 4, eighth = threadIdx.x % 32 / 4, layer = warp / (ACROSS * DOWN);
  const int my_col = warp % ACROSS * 16 * WIDTH + eighth, top = warp / ACROSS % DOWN * 8 * HEIGHT;

  const Decoder<true> decoder(u32(groups) >> 31);
  const Lines weight(p, col, units, groups);
  constexpr int HIGH = HIGH_BITS ? HIGH_BITS : 1;
  const Panel<THREADS, COLS, DEPTH * LOW_BITS / 8, LOW_STRIDE, LOW_BITS < 4 ? 8 : 16> low(
      weight.low, 4 * LOW_BITS * units, cols, 4 * LOW_BITS * units);
  const Panel<THREADS, COLS, DEPTH * HIGH / 8, HIGH_STRIDE, 4 * HIGH> high(weight.high, 4 * HIGH * units, cols, 4 * HIGH * units);
  const i64 x_step = p.operand[A].step[ROW] * sizeof(X_TYPE);
  const char* x_origin = p.data[A] + p.operand[A].offset * sizeof(X_TYPE) + row * TERMS * x_step;
  const Panel<THREADS, LINES, DEPTH * X_BYTES, X_STRIDE, 16> x_lines(x_origin, x_step, rows * TERMS, (depth * X_BYTES + 15) & ~15);
  Waiting<Numbers, COLS> numbers;
  Waiting<float, LINES> x_scales;

  auto copy_codes = [&](int stage, char* buffer) {
    low.copy(stage, buffer);
    if constexpr (HIGH_BITS > 0) high.copy(stage, buffer + LOW_PANEL);
  };
  auto copy_x = [&](int stage, char* buffer) {
    if constexpr (!RESIDENT) x_lines.copy(stage, buffer + LOW_PANEL + HIGH_PANEL);
  };
  auto fetch_numbers = [&](int stage) {
    if constexpr (!UNBROKEN) numbers.fetch(stage, cols, groups, [&](int index) { return weight.group(index); });
  };
  auto fetch_x_scales = [&](int stage) {
    const float* first = (const float*)p.data[X_SCALES] + row * groups;
    if constexpr (GROUP_SCALES) x_scales.fetch(stage, rows, groups, [&](int index) { return first[index]; });
  };

  // A layer's parameters never change, so their first loads need not wait for the kernel before.
  fetch_numbers(0);
  prefetch<THREADS>(weight.numbers, cols * groups * NUMBERS_PER_GROUP);
  if constexpr (HAS_FACTORS) prefetch<THREADS>((const FACTOR_TYPE*)p.data[FACTORS], depth);
  Numbers of_row[WIDTH][2];
  if constexpr (UNBROKEN) {
#pragma unroll
    for (int j = 0; j < 2 * WIDTH; j++) of_row[j / 2][j % 2] = weight.group(min(my_col + 8 * j, cols - 1));
  }
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; stage++) {
    if (stage < stages) copy_codes(stage, shared.stages[stage]);
    commit_copies();
  }
  await_previous_kernel();
  if constexpr (RESIDENT) {
    make_resident(p, rows, shared.resident);
  } else {
    fetch_x_scales(0);
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++) {
      if (stage < stages) copy_x(stage, shared.stages[stage]);
      commit_copies();
    }
  }

  float sums[HEIGHT][WIDTH][4] = {};
  Dot unbroken[HEIGHT][WIDTH][4] = {};
#pragma unroll 1
  for (int stage = 0, slot = 0, freed = STAGES - 1; stage < stages; stage++, freed = slot, slot = slot + 1 < STAGES ? slot + 1 : 0) {
    const int side = stage % 2 * PIECES;
    if constexpr (!UNBROKEN) numbers.store(shared.numbers + side);
    if constexpr (GROUP_SCALES) x_scales.store(shared.x_scales + side);
    await_copies<STAGES - 2>();
    __syncthreads();
    if (stage + 1 < stages) fetch_numbers(stage + 1), fetch_x_scales(stage + 1);
    if (const int ahead = stage + STAGES - 1; ahead < stages) copy_codes(ahead, shared.stages[freed]), copy_x(ahead, shared.stages[freed]);
    commit_copies();
    if (stage * DEPTH + layer * SPAN >= depth) continue;

    const char* buffer = shared.stages[slot];
    const char* x = RESIDENT ? shared.resident + min(eighth, rows * TERMS - 1) * X_STRIDE + stage * DEPTH * X_BYTES
                             : buffer + LOW_PANEL + HIGH_PANEL + (top + eighth) * X_STRIDE;
#pragma unroll
    for (int within = 0; within < SPAN / PIECE; within++) {
      const u32 piece = layer * (SPAN / PIECE) + within, part = 4 * piece + quarter;
      u32 levels[WIDTH][TURNS][4];
      Numbers of_piece[WIDTH][2];
#pragma unroll
      for (int j = 0; j < 2 * WIDTH; j++) {
        const int line = my_col + 8 * j;
        const Unit unit = read_quads<PIECE / 16>(buffer + line * LOW_STRIDE, buffer + LOW_PANEL + line * HIGH_STRIDE, part * (PIECE / 16));
#pragma unroll
        for (int word = 0; word < 2 * TURNS; word++) levels[j / 2][word / 2][word % 2 * 2 + j % 2] = levels_of(decoder, unit, word);
        if constexpr (!UNBROKEN) of_piece[j / 2][j % 2] = shared.numbers[side + piece][line];
      }
#pragma unroll
      for (int i = 0; i < HEIGHT; i++) {
        const auto inputs = ((const Pack<u32, 2 * TURNS>*)(x + 8 * i * X_STRIDE))[part];
        // Zero points and offsets multiply the sum of x, which a weight of ones gives.
        Dot x_sums[4] = {NOTHING, NOTHING, NOTHING, NOTHING};
        if constexpr (SHIFT != NO_SHIFT) {
#pragma unroll
          for (int turn = 0; turn < TURNS; turn++) multiply(x_sums, {ones(), ones(), ones(), ones()}, inputs.at + 2 * turn);
        }
        Pack<float, 2> factors = {1, 1};
        if constexpr (GROUP_SCALES) factors = *(const Pack<float, 2>*)&shared.x_scales[side + piece][top + 8 * i + 2 * quarter];
#pragma unroll
        for (int j = 0; j < WIDTH; j++) {
          Dot dots[4] = {NOTHING, NOTHING, NOTHING, NOTHING};
#pragma unroll
          for (int turn = 0; turn < TURNS; turn++) multiply(UNBROKEN ? unbroken[i][j] : dots, levels[j][turn], inputs.at + 2 * turn);
          if constexpr (!UNBROKEN) {
#pragma unroll
            for (int r = 0; r < 4; r++)
              sums[i][j][r] += of_piece[j][r / 2].sum(value_of(dots[r]), value_of(x_sums[r % 2])) * factors.at[r % 2];
          }
        }
      }
    }
  }

  __syncthreads();
  Partial& partial = *(Partial*)memory;
#pragma unroll
  for (int i = 0; i < HEIGHT; i++)
#pragma unroll
    for (int j = 0; j < WIDTH; j++)
#pragma unroll
      for (int r = 0; r < 4; r++) {
        const float sum = UNBROKEN ? of_row[j][r / 2].sum(unbroken[i][j][r], 0) : sums[i][j][r];
        partial[layer][top + 8 * i + 2 * quarter + r % 2][my_col + 16 * j + 8 * (r / 2)] = sum;
      }
  __syncthreads();
  finish_tile(p, partial, row, col, rows, cols);
}
