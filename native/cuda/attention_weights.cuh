// Softmax as the keys come: a weight is exp(score - largest), and the sums so far shrink when the largest grows.
#pragma once
#include "common.cuh"

// The largest score before any key is seen. It is finite, so that a hidden key's weight is 0 even then.
constexpr REAL LOWEST = sizeof(REAL) == 4 ? -0x1.fffffep127 : -0x1.fffffffffffffp1023;
#define HIDDEN REAL(__int_as_float(0xff800000))

// What one split of the keys leaves for a row: its sums, then its largest score and its total weight.
constexpr int PART_WEIGHTS = (VALUE_WIDTH + 3) / 4 * 4, PART_PITCH = PART_WEIGHTS + 4;

INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

constexpr float LOG2_E = 1.4426950408889634f;
INLINE float weight_of(float score, float largest) { return power_of_two((score - largest) * LOG2_E); }
INLINE double weight_of(double score, double largest) { return exp(score - largest); }

// The largest weight is 1, so only a query that sees nothing has a smaller total. Its sums are 0.
INLINE REAL average(REAL sum, REAL total) { return sum / fmax(total, REAL(0.5)); }
