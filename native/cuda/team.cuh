// Teams: the threads that share a piece of work. They are `spacing` apart, so that where rows lie side by side in
// memory, neighbouring threads belong to neighbouring teams and read neighbouring elements.
#pragma once
#include "common.cuh"

constexpr int WARP = 32;

// The low bytes of p.code are the logarithms of the lanes and of the spacing. The third is the kernel's own flag.
struct Member {
  int lanes, spacing, lane;
  i64 team;
  bool flag;

  INLINE explicit Member(const Params& p) {
    const int lane_bits = p.code & 0xff, spacing_bits = p.code >> 8 & 0xff;
    lanes = 1 << lane_bits, spacing = 1 << spacing_bits, flag = p.code >> 16;
    lane = threadIdx.x >> spacing_bits & (lanes - 1);
    const int within = threadIdx.x >> (spacing_bits + lane_bits) << spacing_bits | (threadIdx.x & (spacing - 1));
    team = i64(blockIdx.x) * (THREADS >> lane_bits) + within;
  }
};
