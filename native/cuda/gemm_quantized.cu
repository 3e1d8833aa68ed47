// Few rows times a packed weight. A block does ROWS rows of x and WARPS × WIDTH columns: the lanes of a warp share out
// the units of 32 depths. x passes through shared memory, UNROLL units a lane at a time. With INTEGERS it holds int8
// codes. PIECES is 1 if a unit lies within one group, else 2, and p.count is the number of pieces in a group.
#include "decoder.cuh"
#include "epilogue.cuh"

constexpr int X_SCALES = SIXTH;
constexpr int THREADS = 32 * WARPS, UNITS = 32 * UNROLL;
constexpr int PARTS = INTEGERS ? 2 : 8;  // The 16 bytes that a unit takes in x.
constexpr int TURNS = (PARTS * UNITS + THREADS - 1) / THREADS;

// This thread's share of one row of x, from part `first` on, with zeros past its end. All its loads go out together.
template <class T>
INLINE void fetch_x(const Params& p, const T* row, int first, uint4 (&parts)[TURNS]) {
  const int depth = p.depth;
  if constexpr (INTEGERS) {
#pragma unroll
    for (int t = 0; t < TURNS; t++) parts[t] = ((const uint4*)row)[min(first + t * THREADS, depth / 16 - 1)];
  } else {
    Pack<T, 4> runs[TURNS];
    if (p.operand[A].vector) {
#pragma unroll
      for (int t = 0; t < TURNS; t++) runs[t] = as_run(row + min(4 * (first + t * THREADS), depth - 4));
    } else {
#pragma unroll
      for (int i = 0; i < 4 * TURNS; i++)
        runs[i / 4].at[i % 4] = row[min(4 * (first + i / 4 * THREADS) + i % 4, depth - 1) * p.operand[A].step[COL]];
    }
#pragma unroll
    for (int i = 0; i < 4 * TURNS; i++) {
      const bool exists = 4 * (first + i / 4 * THREADS) + i % 4 < depth;
      (&parts[i / 4].x)[i % 4] = exists ? __float_as_uint(widen(runs[i / 4].at[i % 4])) : 0;
    }
  }
}

// One quad's share of a group's sums. `x` is the part that holds its inputs.
#if INTEGERS
using Sum = int;

INLINE void add_products(Sum& sum, const Decoder<true>& decoder, const Unit& unit, int quad, const uint4& x) {
  sum = __dp4a(int(decoder.level_bytes(unit, quad)), int((&x.x)[quad % 4]), sum);
}

INLINE void add_inputs(Sum& sum, int quad, const uint4& x) { sum = __dp4a(int(EACH_BYTE), int((&x.x)[quad % 4]), sum); }
#else
using Sum = float;

INLINE void add_products(Sum& sum, const Decoder<false>& decoder, const Unit& unit, int quad, const uint4& x) {
#pragma unroll
  for (int index = 0; index < 4; index++) sum += decoder.level(unit, quad, index) * __uint_as_float((&x.x)[index]);
}

INLINE void add_inputs(Sum& sum, int quad, const uint4& x) {
  sum += (__uint_as_float(x.x) + __uint_as_float(x.y)) + (__uint_as_float(x.z) + __uint_as_float(x.w));
}
#endif

// A layer's weights never change, so their first loads need not wait for the kernel before.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) run(const __grid_constant__ Params p) {
  // Part-major, so that neighbouring lanes read neighbours. The XOR spreads the threads that stage one unit.
  __shared__ uint4 staged[ROWS][PARTS][UNITS];
  const int lane = threadIdx.x % 32, units = (p.depth + 31) / 32, per_group = p.count;
  i64 tile = blockIdx.x;
  const i64 row = split(tile, (p.size[ROW] + ROWS - 1) / ROWS) * ROWS, col = (tile * WARPS + threadIdx.x / 32) * WIDTH;
  const Decoder<INTEGERS> decoder(u32(per_group) >> 31);
  // Columns past the edge repeat the last, and are never stored.
  const i64 first = min(col, p.size[COL] - 1);
  const int last = min(p.size[COL] - 1 - first, i64(WIDTH));
  const int pieces = PIECES == 1 ? units : (p.depth + 15) / 16, groups = (pieces + per_group - 1) / per_group;
  const Lines lines(p, first, units, groups);
  float sum[ROWS][WIDTH] = {};

  for (int start = 0; start < units; start += UNITS) {
    Unit words[UNROLL][WIDTH];
    Numbers numbers[UNROLL][PIECES][WIDTH];
    u32 group[UNROLL][PIECES];
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      const int unit = min(start + 32 * u + lane, units - 1);
#pragma unroll
      for (int piece = 0; piece < PIECES; piece++) {
        // A row's padding may lie past its last group.
        const int index = PIECES == 1 ? unit : min(2 * unit + piece, pieces - 1);
        group[u][piece] = u32(index) / u32(per_group);
      }
#pragma unroll
      for (int j = 0; j < WIDTH; j++) {
        const u32 line = min(j, last);
        words[u][j] = lines.unit(line * units + unit);
#pragma unroll
        for (int piece = 0; piece < PIECES; piece++) numbers[u][piece][j] = lines.group(line * groups + group[u][piece]);
      }
    }
    if (start == 0) await_previous_kernel();
    else __syncthreads();
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      const X_TYPE* x = (const X_TYPE*)p.data[A] + p.operand[A].offset + min(row + i, p.size[ROW] - 1) * p.operand[A].step[ROW];
      uint4 parts[TURNS];
      fetch_x(p, x, start * PARTS + threadIdx.x, parts);
#pragma unroll
      for (int t = 0; t < TURNS; t++) {
        const u32 part = threadIdx.x + t * THREADS;
        if (PARTS * UNITS % THREADS == 0 || part < PARTS * UNITS) staged[i][part % PARTS][part / PARTS ^ part % PARTS] = parts[t];
      }
    }
    __syncthreads();

#pragma unroll
    for (int turn = 0; turn < UNROLL * PIECES; turn++) {
      const int u = turn / PIECES, piece = turn % PIECES;
      if (start + 32 * u + lane >= units) continue;
      Sum dots[ROWS][WIDTH] = {}, x_sums[ROWS] = {};
#pragma unroll
      for (int step = 0; step < 8 / PIECES; step++) {
        const int quad = 8 / PIECES * piece + step, part = INTEGERS ? quad / 4 : quad;
#pragma unroll
        for (int j = 0; j < WIDTH; j++)
#pragma unroll
          for (int i = 0; i < ROWS; i++) {
            const uint4 x = staged[i][part][(32 * u + lane) ^ part];
            add_products(dots[i][j], decoder, words[u][j], quad, x);
            if (SHIFT != NO_SHIFT && j == 0) add_inputs(x_sums[i], quad, x);
          }
      }
#pragma unroll
      for (int i = 0; i < ROWS; i++)
#pragma unroll
        for (int j = 0; j < WIDTH; j++) {
          if constexpr (INTEGERS) {
            const i64 at = p.operand[X_SCALES].offset + min(row + i, p.size[ROW] - 1) * p.operand[X_SCALES].step[ROW];
            const float x_scale = ((const float*)p.data[X_SCALES])[at + group[u][piece]];
            sum[i][j] += numbers[u][piece][j].sum((int(dots[i][j]) >> LEVEL_SHIFT) * x_scale, x_sums[i] * x_scale);
          } else {
            sum[i][j] += numbers[u][piece][j].sum(dots[i][j], x_sums[i]);
          }
        }
    }
  }

  float mine = 0;
#pragma unroll
  for (int i = 0; i < ROWS * WIDTH; i++) {
    float total = sum[i / WIDTH][i % WIDTH];
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) total += __shfl_xor_sync(~0u, total, distance);
    if (lane == i) mine = total;
  }
  const i64 i = row + lane / WIDTH, j = col + lane % WIDTH;
  if (lane < ROWS * WIDTH && i < p.size[ROW] && j < p.size[COL]) finish(p, locate(p, 0, ROW), i, j, mine);
}
