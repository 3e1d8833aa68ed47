// Writes the weights that packed rows stand for, as OUT_TYPE, and undoes any rotation and scaling of the layer's input.
// A warp does 256 depths of LINES rows, and p.count codes share a scale. With ALIGNED, an octet is one store.
#include "decoder.cuh"
#include "octets.cuh"

constexpr int ROW = AXES - 2, COL = AXES - 1;

KERNEL(THREADS, 1) {
  const int width = p.depth, group = p.count, units = (width + 31) / 32, groups = (width - 1) / group + 1;
  const Decoder<false> decoder(u32(group) >> 31);
  if constexpr (HAS_TABLE) __syncthreads();
  i64 top = (i64(blockIdx.x) * THREADS + threadIdx.x) / 32;
  const int first = 256 * split(top, (width + 255) / 256) + 8 * (threadIdx.x % 32);
  top *= LINES;
  if (top >= p.size[ROW]) return;
  // Rows and depths past the edge repeat the last, and are never stored.
  const int last = min(p.size[ROW] - 1 - top, i64(LINES));
  const u32 depth = min(first, (width - 1) & ~7);

  Unit words[LINES];
  Numbers numbers[LINES];
#pragma unroll
  for (int j = 0; j < LINES; j++) {
    const Lines line(p, top + min(j, last), units, groups);
    words[j] = read_quads<2>(line.low, line.high, depth / 8 * 2);
    numbers[j] = line.group(depth / u32(group));
  }
  Octet factors;
  if constexpr (HAS_FACTORS) load_octet<FACTOR_TYPE>(p, FACTORS, 0, first, factors);

#pragma unroll
  for (int j = 0; j < LINES; j++) {
    Octet v;
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] = numbers[j].sum(decoder.level(words[j], i / 4, i % 4), 1);
    rotate(v);
    if constexpr (HAS_FACTORS) {
#pragma unroll
      for (int i = 0; i < 8; i++) v[i] *= factors[i];
    }
    if (j > last || first >= width) continue;
    OUT_TYPE* out = (OUT_TYPE*)p.data[OUT] + p.operand[OUT].offset + (top + j) * p.operand[OUT].step[ROW];
    if constexpr (ALIGNED) {
      store_run(out + first, v);
    } else {
#pragma unroll
      for (int i = 0; i < 8; i++)
        if (first + i < width) narrow(out[(first + i) * p.operand[OUT].step[COL]], v[i]);
    }
  }
}
