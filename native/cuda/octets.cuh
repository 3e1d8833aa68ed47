// A quantised layer's scaling and rotation, in registers. A thread holds an octet, eight neighbouring values of a row,
// and the lanes of a warp hold neighbouring octets.
//
// FACTOR_TYPE    of the gains and signs, if HAS_FACTORS
// ROTATION       the length of its blocks, a power of two up to 256. 1 is none
// ROTATION_NORM  1 / √ROTATION
// IN_RUNS        whether x and the factors lie in aligned runs of four. A branch would keep their loads apart
#pragma once
#include "fwht.cuh"

constexpr int FACTORS = EIGHTH;
using Octet = float[8];

// The values from `first` on of an operand's row, with zeros from p.depth on.
template <class T>
INLINE void load_octet(const Params& p, int role, i64 row, int first, Octet& v) {
  const Operand& operand = p.operand[role];
  const T* line = (const T*)p.data[role] + operand.offset + row * operand.step[AXES - 2];
  const int depth = p.depth;
  Pack<T, 4> runs[2];
  if constexpr (IN_RUNS) {
#pragma unroll
    for (int r = 0; r < 2; r++) runs[r] = as_run(line + min(first + 4 * r, depth - 4));
  } else {
#pragma unroll
    for (int i = 0; i < 8; i++) runs[i / 4].at[i % 4] = line[min(first + i, depth - 1) * operand.step[AXES - 1]];
  }
#pragma unroll
  for (int i = 0; i < 8; i++) v[i] = first + i < depth ? widen(runs[i / 4].at[i % 4]) : 0.0f;
}

// The whole warp must call this.
INLINE void rotate(Octet& v) {
  if constexpr (ROTATION > 1) {
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] *= float(ROTATION_NORM);
  }
  combine<(ROTATION - 1) % 8>(v);
#pragma unroll
  for (int distance = 1; distance < ROTATION / 8; distance *= 2) {
    const float sign = threadIdx.x & distance ? -1.0f : 1.0f;
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] = fmaf(v[i], sign, __shfl_xor_sync(~0u, v[i], distance));
  }
}

// Three bfloat16 terms add up to a float32 exactly. Each term's octet is stored `stride` bytes after the last.
INLINE void store_terms(char* first, i64 stride, Octet& v) {
#pragma unroll
  for (int term = 0; term < 3; term++) {
    Pack<u32, 4> words;
#pragma unroll
    for (int i = 0; i < 4; i++) words.at[i] = __byte_perm(__float_as_uint(v[2 * i]), __float_as_uint(v[2 * i + 1]), 0x7632);
    *(uint4*)(first + term * stride) = (const uint4&)words;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      // An infinity leaves nothing over, where the difference would be NaN.
      const float taken = __uint_as_float(__float_as_uint(v[i]) & 0xffff0000);
      v[i] = v[i] == taken ? 0.0f : v[i] - taken;
    }
  }
}
