// Loads and stores of operands whose types are known when a kernel is compiled.
#pragma once
#include "common.cuh"

constexpr int COL = AXES - 1;

// A run is four elements along the last axis, of which `length` exist. A load repeats the last of those.
template <class T>
INLINE Pack<T, 4> load_run(const Params& p, int role, const Place& place, int length) {
  const T* data = (const T*)p.data[role] + place.at[role];
  if (p.operand[role].aligned && length == 4) return as_run(data);
  Pack<T, 4> run;
#pragma unroll
  for (int i = 0; i < 4; i++) run.at[i] = data[min(i, length - 1) * p.operand[role].step[COL]];
  return run;
}

template <class T>
INLINE void store_run(const Params& p, int role, const Place& place, int length, const Pack<T, 4>& run) {
  T* data = (T*)p.data[role] + place.at[role];
  if (p.operand[role].aligned && length == 4) return store_whole(data, run);
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (i < length) data[i * p.operand[role].step[COL]] = run.at[i];
}
