// Writes the weights that packed rows stand for. Each of p.count threads does a unit, and p.depth codes share a scale.
#include "decoder.cuh"

constexpr int ROW = AXES - 2, COL = AXES - 1;

KERNEL(THREADS, 1) {
  const int width = p.size[COL], group = p.depth, units = (width + 31) / 32, groups = (width - 1) / group + 1;
  const Decoder<false> decoder(u32(group) >> 31);
  if constexpr (HAS_TABLE) __syncthreads();
  i64 line = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (line >= p.count) return;
  const int index = split(line, units);
  const Lines lines(p, line, units, groups);
  const Unit unit = lines.unit(index);
  const i64 start = p.operand[OUT].offset + line * p.operand[OUT].step[ROW];
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int first = 32 * index + 16 * half;
    if (first >= width) return;
    const Numbers numbers = lines.group(u32(first) / u32(group));
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const float weight = numbers.sum(decoder.level(unit, 4 * half + i / 4, i % 4), 1);
      if (first + i < width) store(p, start + (first + i) * p.operand[OUT].step[COL], weight);
    }
  }
}
