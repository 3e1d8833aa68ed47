// Finishes attention whose keys were split. A block does one row, whose p.code parts lie side by side.
#include "attention_weights.cuh"

constexpr int PARTS = FIRST, COL = AXES - 1;

KERNEL(THREADS, 1) {
  const Place place = locate(p, blockIdx.x, COL);
  const REAL* parts = (const REAL*)p.data[PARTS] + place.at[PARTS];
  REAL largest = LOWEST;
  for (int part = threadIdx.x % 32; part < p.code; part += 32)
    largest = fmax(largest, parts[part * PART_PITCH + PART_WEIGHTS]);
#pragma unroll
  for (int step = 1; step < 32; step *= 2) largest = fmax(largest, __shfl_xor_sync(~0u, largest, step));

  for (int col = threadIdx.x; col < VALUE_WIDTH; col += THREADS) {
    REAL sum = 0, total = 0;
#pragma unroll 16
    for (int part = 0; part < p.code; part++) {
      const REAL* theirs = parts + part * PART_PITCH;
      const REAL share = weight_of(theirs[PART_WEIGHTS], largest);
      sum += share * theirs[col], total += share * theirs[PART_WEIGHTS + 1];
    }
    store(p, place.at[OUT] + col * p.operand[OUT].step[COL], average(sum, total));
  }
}
