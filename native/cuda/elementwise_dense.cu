// A formula of operands that are each one aligned stretch of memory, or one value. That is the usual case for large
// arrays, and with no strides to follow, half types keep up with the memory too.
//
// A thread does RUNS runs of WIDTH elements, and the blocks cover the operands exactly.
#include "formula.cuh"

template <class T>
INLINE Pack<T, WIDTH> load_wide(const Params& p, int role, i64 start) {
  const T* data = (const T*)p.data[role] + p.operand[role].offset;
  if (p.operand[role].step[COL]) return *(const Pack<T, WIDTH>*)(data + start);
  Pack<T, WIDTH> run;
#pragma unroll
  for (int i = 0; i < WIDTH; i++) run.at[i] = *data;
  return run;
}

KERNEL(THREADS, 1) {
  const i64 first = (i64(blockIdx.x) * THREADS * RUNS + threadIdx.x) * WIDTH;
#define ARRAY(value, role, T) \
  Pack<T, WIDTH> value##_runs[RUNS]; \
  _Pragma("unroll") for (int r = 0; r < RUNS; r++) value##_runs[r] = load_wide<T>(p, role, first + r * THREADS * WIDTH);
#define NUMBER(value, role, T) const T value = T(p.operand[role].number);
  INPUTS
#undef ARRAY
#undef NUMBER

#pragma unroll
  for (int r = 0; r < RUNS; r++) {
#define OUTPUT(value, role, T) Pack<T, WIDTH> out##role;
    OUTPUTS
#undef OUTPUT
#pragma unroll
    for (int i = 0; i < WIDTH; i++) {
#define ARRAY(value, role, T) const auto value = widen(value##_runs[r].at[i]);
#define NUMBER(value, role, T)
#define OUTPUT(value, role, T) narrow(out##role.at[i], value);
      INPUTS
      STEPS
      OUTPUTS
#undef OUTPUT
    }
#define OUTPUT(value, role, T) \
  store_whole((T*)p.data[role] + p.operand[role].offset + first + r * THREADS * WIDTH, out##role);
    OUTPUTS
  }
}
