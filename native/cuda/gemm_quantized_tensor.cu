// x times a packed weight, on tensor cores. Codes and x stream through STAGES buffers of shared memory.
//
// The levels are the instruction's operand of 16 lines, exactly, and x is the other. They are multiplied a PIECE at a
// time: some depths that lie in one group. The piece's sums are then scaled in float32.
//
// WIDTH, HEIGHT      a warp does 16 × WIDTH columns and 8 × HEIGHT lines of x
// ACROSS, DOWN, DEEP the block's warps along the columns, the lines and k. Each takes SPAN depths of a stage
// SPLITS             the blocks that share out the stages of one tile, and then its results
// WARPGROUPS         whether four warps multiply together, as on Hopper. WIDTH and DOWN are then 1
// OPERAND            float16, bfloat16, or with INTEGERS, int8 codes
// TERMS              the lines that add up to a row of x: 1, or 3 for float32
// RESIDENT           0, or the number of rows of X_TYPE that the block itself scales, rotates and splits into terms
// GROUP_PIECES       the pieces in a group
// UNBROKEN           whether integer sums run over the whole row before they are scaled
// ROW_SCALES         whether x has a scale for each row. Otherwise codes have one for each group
// *_STRIDE           the bytes from line to line in shared memory. lower_packed.py keeps lanes on different banks
#include "cluster.cuh"
#include "epilogue.cuh"
#include "fragments.cuh"
#include "prologue.cuh"
#include "staging.cuh"
#include "warpgroup.cuh"

constexpr int X_SCALES = SIXTH;
constexpr int THREADS = 32 * ACROSS * DOWN * DEEP, COLS = 16 * WIDTH * ACROSS, LINES = 8 * HEIGHT * DOWN;
constexpr int ROWS = RESIDENT ? RESIDENT : LINES / TERMS, DEPTH = SPAN * DEEP, PIECES = DEPTH / PIECE;
constexpr bool GROUP_SCALES = INTEGERS && !ROW_SCALES;

// The block's shared memory, in order. The partial sums at the end reuse it.
constexpr int LOW_PANEL = COLS * LOW_STRIDE, HIGH_PANEL = COLS * HIGH_STRIDE, X_PANEL = RESIDENT ? 0 : LINES * X_STRIDE;
constexpr int ALIGNMENT = WARPGROUPS ? 1024 : 16;
constexpr int STAGE_BYTES = (X_PANEL + LOW_PANEL + HIGH_PANEL + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
struct Shared {
  char stages[STAGES][STAGE_BYTES];
  char resident[RESIDENT * TERMS * X_STRIDE + 16];
  uint4 pairs[PAIRS_BYTES / 16 + 1];
  Numbers numbers[UNBROKEN ? 1 : 2 * PIECES][COLS + 4];
  float x_scales[GROUP_SCALES ? 2 * PIECES : 1][LINES + 4];
};
using Partial = float[DEEP][LINES][COLS + 4];
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Partial) <= SHARED_BYTES, "lower_packed.py disagrees");

#if UNBROKEN
using Sums = int[HEIGHT][WIDTH][4];
#else
using Sums = float[HEIGHT][WIDTH][4];
#endif

#if WARPGROUPS
// `x` is the stage's panel. While one warpgroup scales its sums, another has the tensor cores.
INLINE void multiply_piece(Sums& sums, const Levels& levels, const Numbers (&numbers)[2], const char* x, u32 piece) {
  const auto panel = describe(x);
  auto start = [&](auto* dots, int i, bool add) {
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      const u32 byte = 32 * (piece * TURNS + turn);
      start_product<64>(dots, levels[turn], panel + ((byte / 128 * LINES + 8 * i) * 128 + byte % 128) / 16, add || turn > 0);
    }
  };
#if UNBROKEN
  begin_products();
#pragma unroll
  for (int i = 0; i < HEIGHT; i += 8) start(sums + i, i, true);
  await_products();
#pragma unroll
  for (int i = 0; i < HEIGHT; i += 8) collect<64>(sums + i);
#else
#pragma unroll
  for (int i = 0; i < HEIGHT; i += 8) {
    float dots[8][1][4];
    begin_products();
    start(dots, i, false);
    await_products();
    collect<64>(dots);
#pragma unroll
    for (int r = 0; r < 32; r++) sums[i + r / 4][0][r % 4] += numbers[r % 4 / 2].sum(dots[r / 4][0][r % 4], 0);
  }
#endif
}
#else
// `x` is the lane's first line, and `x_scales` are those of its first sums.
INLINE void multiply_piece(Sums& sums, const Levels (&levels)[WIDTH], const Numbers (&numbers)[WIDTH][2], const char* x,
                           u32 part, const float* x_scales) {
#pragma unroll
  for (int i = 0; i < HEIGHT; i++) {
    auto inputs = ((const Pack<u32, 2 * TURNS>*)(x + 8 * i * X_STRIDE))[part];
    if constexpr (PAIRS) pair_up(inputs);
    // Zero points and offsets multiply the sum of x, which a weight of ones gives.
    Dot x_sums[4] = {NOTHING, NOTHING, NOTHING, NOTHING};
    if constexpr (SHIFT != NO_SHIFT) {
#pragma unroll
      for (int turn = 0; turn < TURNS; turn++) multiply(x_sums, {ones(), ones(), ones(), ones()}, inputs.at + 2 * turn);
    }
    Pack<float, 2> factors = {1, 1};
    if constexpr (GROUP_SCALES) factors = *(const Pack<float, 2>*)(x_scales + 8 * i);
#pragma unroll
    for (int j = 0; j < WIDTH; j++) {
#if UNBROKEN
#pragma unroll
      for (int turn = 0; turn < TURNS; turn++) multiply(sums[i][j], levels[j][turn], inputs.at + 2 * turn);
#else
      Dot dots[4] = {NOTHING, NOTHING, NOTHING, NOTHING};
#pragma unroll
      for (int turn = 0; turn < TURNS; turn++) multiply(dots, levels[j][turn], inputs.at + 2 * turn);
#pragma unroll
      for (int r = 0; r < 4; r++)
        sums[i][j][r] += numbers[j][r / 2].sum(value_of(dots[r]), value_of(x_sums[r % 2])) * factors.at[r % 2];
#endif
    }
  }
}
#endif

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
  for (int row = 0; row < rows; row++) {
    const InputRow<X_TYPE> input(p, row);
    for (int first = 8 * threadIdx.x; first / 256 * 256 < p.depth; first += 8 * THREADS) {
      Octet v;
      input.load(first, v);
      store_terms(lines + row * TERMS * X_STRIDE + 2 * first, X_STRIDE, v);
    }
  }
}

template <class T, int RUN>
INLINE void add_run(const Params& p, int role, i64 row, i64 col, float (&y)[RUN]) {
  const Operand& operand = p.operand[role];
  const T* first = (const T*)p.data[role] + operand.offset + row * operand.step[ROW] + col * operand.step[COL];
#pragma unroll
  for (int r = 0; r < RUN; r++) y[r] += widen(first[r * operand.step[COL]]);
}

// Adds up the blocks and warps along k and the terms of each row, and does the epilogue. Its dtypes are constants, since a block
// has nothing else to do meanwhile.
INLINE void finish_tile(const Params& p, const Partial& partial, const float* row_scales, i64 row, i64 col, int rows, int cols) {
  constexpr int RUN = OUT_IN_RUNS && ROWS * COLS > 2 * THREADS ? 4 : 1, TOGETHER = ROWS * COLS >= 16 * THREADS * SPLITS ? 4 : 1;
  const Operand& out = p.operand[OUT];
  OUT_TYPE* corner = (OUT_TYPE*)p.data[OUT] + out.offset + row * out.step[ROW] + col * out.step[COL];
#pragma unroll TOGETHER
  for (u32 index = RUN * (blockIdx.x % SPLITS * THREADS + threadIdx.x); index < rows * COLS; index += RUN * THREADS * SPLITS) {
    const int i = index / COLS, j = min(int(index % COLS), cols - RUN);
    float y[RUN] = {};
#pragma unroll
    for (int part = 0; part < SPLITS * DEEP * TERMS; part++) {
      const float* first = &partial[part / SPLITS % DEEP][(i + 1) * TERMS - 1 - part / (SPLITS * DEEP)][j];
      const auto run = in_block(part % SPLITS, *(const Pack<float, RUN>*)first);
#pragma unroll
      for (int r = 0; r < RUN; r++) y[r] += run.at[r];
    }
#pragma unroll
    for (int r = 0; r < RUN; r++) y[r] = y[r] * UNSCALE * (ROW_SCALES ? row_scales[i] : 1.0f);
    if constexpr (HAS_BIAS) add_run<BIAS_TYPE>(p, C, row + i, col + j, y);
#pragma unroll
    for (int r = 0; r < RUN; r++) y[r] = activate(y[r]);
    if constexpr (HAS_RESIDUAL) add_run<RESIDUAL_TYPE>(p, RESIDUAL, row + i, col + j, y);
    if (index % COLS < cols) store_run(corner + i * out.step[ROW] + j * out.step[COL], y);
  }
}

extern "C" __global__ void CLUSTER __launch_bounds__(THREADS, BLOCKS) run(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint4 memory[];
  __shared__ float row_scales[ROWS];
  Shared& shared = *(Shared*)memory;
  const int depth = p.depth, units = (depth + 31) / 32, groups = p.count;
  const int all_stages = (depth + DEPTH - 1) / DEPTH, rank = blockIdx.x % SPLITS;
  const int begin = all_stages * rank / SPLITS, stages = all_stages * (rank + 1) / SPLITS - begin;
  i64 tile = blockIdx.x / SPLITS;
  const i64 row = RESIDENT ? 0 : split(tile, (p.size[ROW] + ROWS - 1) / ROWS) * ROWS, col = tile * COLS;
  const int rows = min(p.size[ROW] - row, i64(ROWS)), cols = min(p.size[COL] - col, i64(COLS));
  // The shuffle tells the compiler that a warp's threads agree on this.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int quarter = threadIdx.x % 4, eighth = threadIdx.x % 32 / 4, layer = warp / (ACROSS * DOWN);
  const int my_col = warp % ACROSS * 16 * WIDTH + eighth, top = warp / ACROSS % DOWN * 8 * HEIGHT;

  // Blocks start at different depths, so that they do not all ask for the same lines of x at once.
  constexpr bool STAGGER = !RESIDENT && !WARPGROUPS;
  const int head = STAGGER ? u32(tile) % max(stages, 1) : 0;
  auto along_k = [&](int stage) { return begin + head + stage - (STAGGER && head + stage >= stages ? stages : 0); };

  const Decoder<true> decoder(u32(groups) >> 31);
  const Lines weight(p, col, units, groups);
  constexpr int HIGH = HIGH_BITS ? HIGH_BITS : 1;
  const Panel<THREADS, COLS, DEPTH * LOW_BITS / 8, LOW_STRIDE, LOW_BITS < 4 ? 8 : 16> low(
      weight.low, 4 * LOW_BITS * units, cols, 4 * LOW_BITS * units);
  const Panel<THREADS, COLS, DEPTH * HIGH / 8, HIGH_STRIDE, 4 * HIGH> high(weight.high, 4 * HIGH * units, cols, 4 * HIGH * units);
  const i64 x_step = p.operand[A].step[ROW] * sizeof(X_TYPE);
  const char* x_origin = p.data[A] + p.operand[A].offset * sizeof(X_TYPE) + row * TERMS * x_step;
  const Panel<THREADS, LINES, DEPTH * X_BYTES, X_STRIDE, 16, WARPGROUPS> x_lines(x_origin, x_step, rows * TERMS, (depth * X_BYTES + 15) & ~15);
  Waiting<Numbers, COLS> numbers;
  Waiting<float, LINES> x_scales;

  auto copy_codes = [&](int stage, char* buffer) {
    low.copy(along_k(stage), buffer + X_PANEL);
    if constexpr (HIGH_BITS > 0) high.copy(along_k(stage), buffer + X_PANEL + LOW_PANEL);
  };
  auto copy_x = [&](int stage, char* buffer) {
    if constexpr (!RESIDENT) x_lines.copy(along_k(stage), buffer);
  };
  auto fetch_numbers = [&](int stage) {
    if constexpr (!UNBROKEN) numbers.fetch(along_k(stage), cols, groups, [&](int index) { return weight.group(index); });
  };
  auto fetch_x_scales = [&](int stage) {
    const float* first = (const float*)p.data[X_SCALES] + row * groups;
    if constexpr (GROUP_SCALES) x_scales.fetch(along_k(stage), rows, groups, [&](int index) { return first[index]; });
  };

  // A layer's parameters never change, so their first loads need not wait for the kernel before.
  fetch_numbers(0);
  prefetch<THREADS>(weight.numbers, cols * groups * NUMBERS_PER_GROUP);
  prefetch_gains<THREADS>(p);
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
  if constexpr (PAIRS) fill_pairs<THREADS>(decoder, shared.pairs);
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

  if constexpr (ROW_SCALES)
    for (int i = threadIdx.x; i < rows; i += THREADS) row_scales[i] = ((const float*)p.data[X_SCALES])[row + i];

  Sums sums = {};
#pragma unroll 1
  for (int stage = 0, slot = 0, freed = STAGES - 1; stage < stages; stage++, freed = slot, slot = slot + 1 < STAGES ? slot + 1 : 0) {
    const int side = stage % 2 * PIECES;
    if constexpr (!UNBROKEN) numbers.store(shared.numbers + side);
    if constexpr (GROUP_SCALES) x_scales.store(shared.x_scales + side);
    await_copies<STAGES - 2>();
    if constexpr (WARPGROUPS) publish_copies();
    __syncthreads();
    if (stage + 1 < stages) fetch_numbers(stage + 1), fetch_x_scales(stage + 1);
    if (const int ahead = stage + STAGES - 1; ahead < stages) copy_codes(ahead, shared.stages[freed]), copy_x(ahead, shared.stages[freed]);
    commit_copies();
    if (DEEP > 1 && along_k(stage) * DEPTH + layer * SPAN >= depth) continue;

    const char *x = shared.stages[slot], *codes = x + X_PANEL;
#pragma unroll
    for (int within = 0; within < SPAN / PIECE; within++) {
      const u32 piece = layer * (SPAN / PIECE) + within, part = 4 * piece + quarter;
      Levels levels[WIDTH];
      Numbers of_piece[WIDTH][2];
#pragma unroll
      for (int j = 0; j < 2 * WIDTH; j++) {
        const int line = my_col + 8 * j;
        const char *low = codes + line * LOW_STRIDE, *high = codes + LOW_PANEL + line * HIGH_STRIDE;
        if constexpr (WARPGROUPS) decode_in_order(decoder, low, high, piece, j % 2, levels[j / 2]);
        else if constexpr (PAIRS) look_up_part(shared.pairs, low, part, j % 2, levels[j / 2]);
        else decode_part(decoder, low, high, part, j % 2, levels[j / 2]);
        if constexpr (!UNBROKEN) of_piece[j / 2][j % 2] = shared.numbers[side + piece][line];
      }
#if WARPGROUPS
      multiply_piece(sums, levels[0], of_piece[0], x, piece);
#else
      const char* line = RESIDENT ? shared.resident + min(eighth, rows * TERMS - 1) * X_STRIDE + along_k(stage) * DEPTH * X_BYTES
                                  : x + (top + eighth) * X_STRIDE;
      multiply_piece(sums, levels, of_piece, line, part, &shared.x_scales[GROUP_SCALES ? side + piece : 0][top + 2 * quarter]);
#endif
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
        const float sum = UNBROKEN ? of_row[j][r / 2].sum(sums[i][j][r], 0) : sums[i][j][r];
        partial[layer][top + 8 * i + 2 * quarter + r % 2][my_col + 16 * j + 8 * (r / 2)] = sum;
      }
  sync_cluster();
  finish_tile(p, partial, row_scales, row, col, rows, cols);
  // A block's shared memory goes when the block does.
  if constexpr (SPLITS > 1) sync_cluster();
}
