// Helpers for the CUDA expressions in linmat/core/scalars.py.
#pragma once
#include "common.cuh"

// x times the logistic function of `gate`.
template <class Real>
INLINE Real gated(Real x, Real gate) { return x / (1 + exp(-gate)); }

// The nearest value that T holds.
template <class T, class Real>
INLINE Real rounded(Real x) {
  T narrowed;
  narrow(narrowed, x);
  return widen(narrowed);
}

// Toward zero, to the nearest end of the range, and NaN to 0.
INLINE int truncated(float x) { return x == x ? __float2int_rz(x) : 0; }
INLINE int truncated(double x) { return x == x ? __double2int_rz(x) : 0; }
