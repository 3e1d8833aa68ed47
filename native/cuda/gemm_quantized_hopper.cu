// Many rows times a packed weight, on Hopper's tensor cores, which work on one batch of products while the next is
// decoded. A block does one tile after another, a slice of 128 depths at a time, and its loads run ahead across tiles.
//
// x comes as slices.cuh lays it out, with a scale for each row. The weight is decoded in registers: to float16, its
// scales included, or with INTEGERS, to the levels of a row that is one group.
//
// GROUPS       the block's warpgroups, each of which does 64 columns
// SLICE_LINES  the rows of a tile, one of the sizes in warpgroup.cuh
// STAGES       the slices that shared memory holds
// GROUP, PIECE the codes that share a scale, and those of a unit that are sure to
#include "bulk.cuh"
#include "epilogue.cuh"
#include "fragments.cuh"
#include "fwht.cuh"
#include "slices.cuh"
#include "staging.cuh"
#include "warpgroup.cuh"

constexpr int X_SCALES = SIXTH;
constexpr int THREADS = 128 * GROUPS, COLS = 64 * GROUPS, HEIGHT = SLICE_LINES / 8, PIECES = INTEGERS ? 0 : 32 / PIECE;
constexpr int SLICE_BYTES = SLICE_LINES * SLICE_DEPTH * X_BYTES, SLICE_TURNS = SLICE_DEPTH * X_BYTES / 32;
// The instructions of a batch. Levels of eight bits need no decoding, so the compiler would load them straight into the
// registers of a batch that is still running. Integers therefore go a slice at a time, and each is awaited.
constexpr int BATCH = 4, PENDING = INTEGERS ? 0 : 1;
// The tiles in flight lie in a band of this many rows, so that they share x and the weight in the cache.
constexpr int BAND = 2048 / SLICE_LINES;

// One plane of a slice's codes. The four lanes of a line copy it together, and then each reads its own unit.
template <int WORDS>
struct Plane {
  static constexpr int EACH = WORDS < 4 ? WORDS : 4, COPIES = WORDS / EACH;
  // The padding keeps the halves of a wide unit on different banks.
  Pack<u32, EACH> chunks[2][COPIES][THREADS + COPIES - 1];

  INLINE void copy(int side, const u32* line, int slice, int units) {
#pragma unroll
    for (int i = 0; i < COPIES; i++) {
      const int word = 4 * WORDS * slice + EACH * (4 * i + threadIdx.x % 4);
      const bool exists = word < WORDS * units;
      const u32 to = __cvta_generic_to_shared(&chunks[side][i][threadIdx.x]);
      start_copy<4 * EACH>(to, (const char*)(line + (exists ? word : 0)), exists ? 4 * EACH : 0);
    }
  }

  INLINE void read(int side, u32* words) const {
#pragma unroll
    for (int i = 0; i < COPIES; i++) {
      const u32 chunk = threadIdx.x % 4 * COPIES + i;
      const auto run = chunks[side][chunk / 4][threadIdx.x / 4 * 4 + chunk % 4];
#pragma unroll
      for (int word = 0; word < EACH; word++) words[EACH * i + word] = run.at[word];
    }
  }
};

struct Shared {
  char x[STAGES][SLICE_BYTES];
  Plane<LOW_BITS> low[STAGES];
  Plane<HIGH_BITS ? HIGH_BITS : 1> high[HIGH_BITS ? STAGES : 1];
  Barrier full[STAGES], free[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "lower_hopper.py disagrees");

// A place in the block's work: a slice of a tile, and the stage that holds it.
struct Cursor {
  u32 tile, down, across, slice = 0, stage = 0, parity = 0;
  // The lane's two lines.
  const u32 *low[2], *high[2];
  const SCALE_TYPE* numbers[2];

  INLINE Cursor(const Params& p) { go_to(p, blockIdx.x); }

  INLINE void go_to(const Params& p, u32 index) {
    const u32 tiles_down = (p.size[ROW] + SLICE_LINES - 1) / SLICE_LINES, tiles_across = (p.size[COL] + COLS - 1) / COLS;
    tile = index;
    if (!exists(p)) return;
    const u32 top = tile / tiles_across / BAND * BAND, within = tile - top * tiles_across, height = min(tiles_down - top, BAND);
    down = top + within % height, across = within / height;
#pragma unroll
    for (int side = 0; side < 2; side++) low[side] = line(p, side).low, high[side] = line(p, side).high, numbers[side] = line(p, side).numbers;
  }

  INLINE bool exists(const Params& p) const { return tile < u32(p.count); }

  INLINE void advance(const Params& p, int slices) {
    if (++stage == STAGES) stage = 0, parity ^= 1;
    if (++slice == slices) slice = 0, go_to(p, tile + gridDim.x);
  }

  // A lane has two neighbouring columns.
  INLINE u32 col() const { return across * COLS + threadIdx.x / 4 * 2; }

  // Columns past the edge repeat the last, and are never stored.
  INLINE Lines line(const Params& p, int side) const {
    return Lines(p, min(col() + side, u32(p.size[COL]) - 1), (int(p.depth) + 31) / 32, (int(p.depth) - 1) / GROUP + 1);
  }
};

// A word of the instruction's operand: four levels, or two weights.
INLINE u32 decode(const Decoder<true>& decoder, const Unit& unit, const Numbers* numbers, int word) {
  const u32 levels = levels_of(decoder, unit, word);
#if INTEGERS
  return levels;
#else
  const Numbers of_piece = numbers[word * 2 / PIECE];
  const float scale = widen(of_piece.scale) * UNSCALE, shift = SHIFT == NO_SHIFT ? 0 : of_piece.sum(0, 1);
  return Halves<float16>::multiply_add(levels, pack(float16{}, scale, scale), pack(float16{}, shift, shift));
#endif
}

template <class T>
INLINE float element(const Params& p, int role, i64 row, u32 col) {
  const Operand& operand = p.operand[role];
  const i64 index = operand.offset + row * operand.step[ROW] + min(col, u32(p.size[COL]) - 1) * operand.step[COL];
  return widen(((const T*)p.data[role])[index]);
}

INLINE void store_pair(float* first, const float (&y)[2]) { store_run(first, y); }

template <class Half>
INLINE void store_pair(Half* first, const float (&y)[2]) { *(u32*)first = pack(Half{}, y[0], y[1]); }

// A lane has two of every eight rows. They go 32 rows at a time, loads first, because a load cannot pass a store.
INLINE void finish_tile(const Params& p, const Cursor& at, const Dot (&sums)[HEIGHT][1][4]) {
  const i64 top = i64(at.down) * SLICE_LINES + threadIdx.x % 4 * 2;
  const u32 col = at.col(), cols = p.size[COL];
  const int rows = col < cols ? min(p.size[ROW] - top, i64(SLICE_LINES)) : 0;
  const Operand& out = p.operand[OUT];
  OUT_TYPE* pair = (OUT_TYPE*)p.data[OUT] + out.offset + top * out.step[ROW] + col * out.step[COL];
  float scales[2], biases[2];
#pragma unroll
  for (int side = 0; side < 2; side++) {
    scales[side] = INTEGERS ? Numbers::at(at.numbers[side], 0).sum(UNSCALE, 0) : 1;
    biases[side] = HAS_BIAS ? element<BIAS_TYPE>(p, C, 0, col + side) : 0;
  }
#pragma unroll
  for (int first = 0; first < HEIGHT; first += 4) {
    float y[8][2];
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int eight = first + i / 2;
      const float row_scale = ((const Pack<float, 2>*)p.data[X_SCALES])[top / 2 + 4 * eight].at[i % 2];
#pragma unroll
      for (int side = 0; side < 2; side++) {
        y[i][side] = activate(float(sums[eight][0][2 * side + i % 2]) * scales[side] * row_scale + biases[side]);
        if constexpr (HAS_RESIDUAL) y[i][side] += element<RESIDUAL_TYPE>(p, RESIDUAL, min(top + 8 * eight + i % 2, p.size[ROW] - 1), col + side);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; pair += (i++ % 2 ? 7 : 1) * out.step[ROW]) {
      if (8 * (first + i / 2) + i % 2 >= rows) continue;
      if constexpr (OUT_IN_RUNS) {
        store_pair(pair, y[i]);
      } else {
        narrow(pair[0], y[i][0]);
        if (col + 1 < cols) narrow(pair[out.step[COL]], y[i][1]);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) run(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint4 memory[];
  Shared& shared = *(Shared*)memory;
  const int depth = p.depth, units = (depth + 31) / 32, slices = (depth + SLICE_DEPTH - 1) / SLICE_DEPTH;
  const Decoder<true> decoder(u32(depth) >> 31);

  // The shuffle tells the compiler that a warp's threads agree on this.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

  auto copy_codes = [&](const Cursor& at) {
#pragma unroll
    for (int side = 0; side < 2 && at.exists(p); side++) {
      shared.low[at.stage].copy(side, at.low[side], at.slice, units);
      if constexpr (HIGH_BITS > 0) shared.high[at.stage].copy(side, at.high[side], at.slice, units);
    }
    commit_copies();
  };
  auto copy_x = [&](const Cursor& at) {
    if (warp == 0 && at.exists(p)) {
      shared.free[at.stage].await(at.parity ^ 1);
      shared.full[at.stage].copy(shared.x[at.stage], p.data[A] + (i64(at.down) * slices + at.slice) * SLICE_BYTES, SLICE_BYTES);
    }
  };
  Numbers next[2][2];
  auto fetch_numbers = [&](const Cursor& at) {
#pragma unroll
    for (int i = 0; i < 2 * PIECES; i++) {
      const u32 first = at.slice * SLICE_DEPTH + threadIdx.x % 4 * 32 + i / 2 * PIECE;
      next[i % 2][i / 2] = Numbers::at(at.numbers[i % 2], min(first, u32(depth) - 1) / GROUP);
    }
  };

  // A layer's parameters never change, so their first loads need not wait for the kernel before.
  Cursor now(p), ahead = now;
  fetch_numbers(now);
  for (int i = 0; i < STAGES - 1; i++, ahead.advance(p, slices)) copy_codes(ahead);
  for (int i = 0; i < STAGES && warp == 0; i++) shared.full[i].expect(1), shared.free[i].expect(THREADS / 32);
  publish_copies();
  __syncthreads();
  await_previous_kernel();
  ahead = now;
  for (int i = 0; i < STAGES - 1; i++, ahead.advance(p, slices)) copy_x(ahead);

  while (now.exists(p)) {
    const Cursor tile = now;
    if constexpr (!INTEGERS) {
      const int groups = (depth - 1) / GROUP + 1, first = tile.across * COLS;
      prefetch<THREADS>(Lines(p, first, units, groups).numbers, min(int(p.size[COL]) - first, COLS) * groups * NUMBERS_PER_GROUP);
    }
    Dot sums[HEIGHT][1][4];
    u32 last_stage;
    __builtin_assume(slices > 0);
#pragma unroll 1
    for (int slice = 0; slice < slices; slice++) {
      await_copies<STAGES - 2>();
      __syncwarp();
      const u32 stage = now.stage, parity = now.parity, panel = describe(shared.x[stage]);
      Unit codes[2] = {};
      Numbers numbers[2][2];
#pragma unroll
      for (int side = 0; side < 2; side++) {
        shared.low[stage].read(side, codes[side].low);
        if constexpr (HIGH_BITS > 0) shared.high[stage].read(side, codes[side].high);
#pragma unroll
        for (int piece = 0; piece < PIECES; piece++) numbers[side][piece] = next[side][piece];
      }
      copy_codes(ahead);
      now.advance(p, slices);
      fetch_numbers(now);
      shared.full[stage].await(parity);

#pragma unroll
      for (int batch = 0; batch < SLICE_TURNS; batch += BATCH) {
        u32 weights[BATCH][4];
#pragma unroll
        for (int i = 0; i < 4 * BATCH; i++) {
          weights[i / 4][i % 4] = decode(decoder, codes[i % 2], numbers[i % 2], word_in<2 * X_BYTES>(2 * batch + i / 2));
          asm volatile("" : "+r"(weights[i / 4][i % 4])::"memory");
        }
        begin_products();
#pragma unroll
        for (int turn = batch; turn < batch + BATCH; turn++)
          start_product<SLICE_LINES>(sums, weights[turn - batch], panel + turn / 4 * SLICE_LINES * 8 + turn % 4 * 2, slice + turn > 0);
        await_products<PENDING>();
        if constexpr (INTEGERS) shared.free[stage].arrive();
        else if (batch == 0 && slice > 0) shared.free[last_stage].arrive();
      }
      last_stage = stage;
      copy_x(ahead);
      ahead.advance(p, slices);
    }
    await_products<0>();
    collect<SLICE_LINES>(sums);
    if constexpr (!INTEGERS) shared.free[last_stage].arrive();
    finish_tile(p, tile, sums);
  }
}
