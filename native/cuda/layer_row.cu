// One row through a whole quantised layer that is small, so that its time is that of waiting. A thread fetches and
// decodes its weights while the kernel before still runs. What is left then is the prologue, and a product in registers.
//
// A team of LANES threads does a column, and each of them UNROLL pieces of 16 depths. p.code pieces make a group.
#include "decoder.cuh"
#include "epilogue.cuh"
#include "prologue.cuh"

// The gap after each piece keeps the lanes on different banks.
constexpr int PIECE = 16, PITCH = PIECE + 4, PIECES = LANES * UNROLL;

template <class T>
INLINE T* element(const Params& p, int role, int col) {
  return (T*)p.data[role] + p.operand[role].offset + col * p.operand[role].step[COL];
}

// Those past the row's end repeat its last piece, and meet only zeros.
INLINE void decode_weights(const Params& p, int col, int lane, float (&weights)[UNROLL][PIECE]) {
  const int depth = p.depth;
  const Lines line(p, col, (depth + 31) / 32, p.count);
  Unit codes[UNROLL];
  Numbers numbers[UNROLL];
#pragma unroll
  for (int u = 0; u < UNROLL; u++) {
    const u32 piece = min(u * LANES + lane, (depth - 1) / PIECE);
    codes[u] = read_quads<PIECE / 4>(line.low, line.high, piece * (PIECE / 4));
    numbers[u] = line.group(piece / p.code);
  }
  const Decoder<false> decoder(u32(depth) >> 31);
  if constexpr (HAS_TABLE) __syncthreads();
#pragma unroll
  for (int u = 0; u < UNROLL; u++)
#pragma unroll
    for (int i = 0; i < PIECE; i++) {
      weights[u][i] = numbers[u].sum(decoder.level(codes[u], i / 4, i % 4), 1);
      // The compiler would put the decoding off until the weight is needed.
      asm volatile("" : "+f"(weights[u][i]));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) run(const __grid_constant__ Params p) {
  __shared__ __align__(16) float prepared[PIECES * PITCH];
  const int lane = threadIdx.x % LANES, mine = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
  const int col = min(mine, int(p.size[COL]) - 1);
  start_next_kernel();
  prefetch_gains<THREADS>(p);
  float weights[UNROLL][PIECE];
  decode_weights(p, col, lane, weights);
  await_previous_kernel();

  const float bias = HAS_BIAS ? widen(*element<BIAS_TYPE>(p, C, col)) : 0;
  const float residual = HAS_RESIDUAL ? widen(*element<RESIDUAL_TYPE>(p, RESIDUAL, col)) : 0;
  const InputRow<X_TYPE> input(p, 0);
#pragma unroll
  for (int turn = 0; turn < PIECES * PIECE; turn += 8 * THREADS) {
    const int first = turn + 8 * threadIdx.x;
    if (first / 256 * 256 >= PIECES * PIECE) break;
    Octet v;
    input.load(first, v);
    float4* to = (float4*)(prepared + first / PIECE * PITCH + first % PIECE);
    if (first < PIECES * PIECE) to[0] = {v[0], v[1], v[2], v[3]}, to[1] = {v[4], v[5], v[6], v[7]};
  }
  __syncthreads();

  float sums[4] = {};
#pragma unroll
  for (int u = 0; u < UNROLL; u++)
#pragma unroll
    for (int i = 0; i < PIECE; i += 4) {
      const auto x = as_run(prepared + (u * LANES + lane) * PITCH + i);
#pragma unroll
      for (int j = 0; j < 4; j++) sums[j] = fmaf(weights[u][i + j], x.at[j], sums[j]);
    }
  float y = (sums[0] + sums[1]) + (sums[2] + sums[3]);
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) y += __shfl_xor_sync(~0u, y, distance);
  if (lane == 0 && col == mine) narrow(*element<OUT_TYPE>(p, OUT, col), activate(y + bias) + residual);
}
