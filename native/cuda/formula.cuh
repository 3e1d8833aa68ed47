// What the kernels that compute a formula share. backends/cuda/expressions.py writes its four lists:
//
// FUNCTIONS  FUNCTION(result type, name, (parameters), (expression)), for each scalar function that it uses
// INPUTS     ARRAY(value, role, stored type) or NUMBER(value, role, type)
// STEPS      STEP(value, call of a function)
// OUTPUTS    OUTPUT(value, role, stored type)
//
// A kernel defines those macros as it needs them, and then names the list. REAL is the type of float arithmetic.
#pragma once
#include "math.cuh"

using Real = REAL;
constexpr int COL = AXES - 1;

#define FUNCTION(Result, name, parameters, expression) INLINE Result name parameters { return expression; }
FUNCTIONS
#define STEP(value, call) const auto value = call;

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
