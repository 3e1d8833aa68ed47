// Finds, for each row that ids name, the last of them that does. Only that one may write the row.
// With p.code 0 it clears those rows' claims, and with 1 it makes them. Each thread does one id.
#include "common.cuh"

KERNEL(THREADS, 1) {
  const i64 place = i64(blockIdx.x) * THREADS + threadIdx.x, rows = p.size[AXES - 1];
  if (place >= p.count) return;
  const int id = ((const int*)p.data[FIRST])[place];
  const i64 row = WRAPS && id < 0 ? id + rows : id;
  if (row < 0 || row >= rows) return;
  int* claim = (int*)p.data[OUT] + row;
  if (p.code) atomicMax(claim, int(place));
  else *claim = 0;
}
