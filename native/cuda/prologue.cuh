// What a layer does to its input before the scaling and the rotation: it is gated, and then normalised with p.beta as eps.
//
// GATE_TYPE, NORM_TYPE  of those operands, if HAS_GATE and HAS_NORM
// GATE_ACTIVATION       an expression in x, from the table of scalar functions
#pragma once
#include "math.cuh"
#include "octets.cuh"

constexpr int NORM = EIGHTH + 1, GATE = EIGHTH + 2;

template <class Real>
INLINE Real gate_of(Real x) { return GATE_ACTIVATION; }

template <int BLOCK>
INLINE void prefetch_gains(const Params& p) {
  if constexpr (HAS_FACTORS) prefetch<BLOCK>((const FACTOR_TYPE*)p.data[FACTORS], p.depth);
  if constexpr (HAS_NORM && IN_RUNS) prefetch<BLOCK>((const NORM_TYPE*)p.data[NORM] + p.operand[NORM].offset, p.depth);
}

// Where a thread's first octet starts. Without a norm, the blocks along the grid's y may share a row.
INLINE int first_octet() { return 8 * (blockIdx.y * blockDim.x + threadIdx.x); }

// One row of the first operand, for a block whose threads each take an octet in turn.
template <class T>
struct InputRow {
  const Params& p;
  const i64 row;
  Octet first_values, first_gains;
  float2 norm_factors = {1, 1};

  // The whole block must make one.
  INLINE InputRow(const Params& p, i64 row) : p(p), row(row) {
    load_gains(first_octet(), first_gains);
    load_gated(first_octet(), first_values);
    if constexpr (HAS_NORM) find_norm();
  }

  // The octet from `first` on, as the product takes it. The whole warp must call this.
  INLINE void load(int first, Octet& v) const {
    Octet gains;
    if (first == first_octet()) {
#pragma unroll
      for (int i = 0; i < 8; i++) v[i] = first_values[i], gains[i] = first_gains[i];
    } else {
      load_gains(first, gains);
      load_gated(first, v);
    }
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] = v[i] * norm_factors.x * norm_factors.y * gains[i];
    rotate(v);
  }

  INLINE void load_gains(int first, Octet& gains) const {
    Octet factors, weights;
    if constexpr (HAS_FACTORS) load_octet<FACTOR_TYPE>(p, FACTORS, 0, first, factors);
    if constexpr (HAS_NORM) load_octet<NORM_TYPE>(p, NORM, 0, first, weights);
#pragma unroll
    for (int i = 0; i < 8; i++) gains[i] = (HAS_FACTORS ? factors[i] : 1.0f) * (HAS_NORM ? weights[i] : 1.0f);
  }

  INLINE void load_gated(int first, Octet& v) const {
    load_octet<T>(p, FIRST, row, first, v);
    if constexpr (HAS_GATE) {
      Octet gate;
      load_octet<GATE_TYPE>(p, GATE, row, first, gate);
#pragma unroll
      for (int i = 0; i < 8; i++) v[i] *= gate_of(gate[i]);
    }
  }

  // The mean square of the row times `scale`, plus eps at that scale.
  INLINE float mean_square(float scale) const {
    __shared__ float warp_sums[32];
    float sum = 0;
    auto add = [&](const Octet& v) {
#pragma unroll
      for (int i = 0; i < 8; i++) sum = fmaf(v[i] * scale, v[i] * scale, sum);
    };
    add(first_values);
    for (int first = 8 * (blockDim.x + threadIdx.x); first < p.depth; first += 8 * blockDim.x) {
      Octet later;
      load_gated(first, later);
      add(later);
    }
    auto over_warp = [](float x) {
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) x += __shfl_xor_sync(~0u, x, distance);
      return x;
    };
    const int lane = threadIdx.x % 32;
    sum = over_warp(sum);
    __syncthreads();
    if (lane == 0) warp_sums[threadIdx.x / 32] = sum;
    __syncthreads();
    return __fdividef(over_warp(lane < blockDim.x / 32 ? warp_sums[lane] : 0), p.depth) + float(p.beta) * scale * scale;
  }

  // Squares that overflow or vanish are summed again at another scale.
  INLINE void find_norm() {
    float scale = 1, mean = mean_square(1);
    if (!(mean >= 0x1p-80f && mean < 0x1p100f)) mean = mean_square(scale = mean < 1 ? 0x1p80f : 0x1p-80f);
    norm_factors = {scale, rsqrtf(mean)};
  }
};
