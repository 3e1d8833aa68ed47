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

template <class Real>
INLINE Real larger(Real x, Real y) { return x > y || x != x ? x : y; }

template <class Real>
INLINE Real smaller(Real x, Real y) { return x < y || x != x ? x : y; }

template <class Real>
INLINE Real signum(Real x) { return x != x ? x : Real((x > 0) - (x < 0)); }

// Python's %, which has the sign of y.
template <class Real>
INLINE Real floored_remainder(Real x, Real y) {
  const Real rest = fmod(x, y);
  if (rest == 0) return copysign(Real(0), y);
  return (rest < 0) != (y < 0) ? rest + y : rest;
}

// Python's //. Flooring x / y would be one too high wherever the division rounds up to a whole number.
template <class Real>
INLINE Real floored_quotient(Real x, Real y) {
  if (y == 0) return x / y;
  const Real rest = fmod(x, y);
  const Real toward_zero = rint((x - rest) / y);
  const Real quotient = rest != 0 && (rest < 0) != (y < 0) ? toward_zero - 1 : toward_zero;
  return bool(signbit(x)) != bool(signbit(y)) ? -fabs(quotient) : fabs(quotient);
}

// x to the power of n. An unsigned T wraps, and a float result is exact if T holds it.
template <class T>
INLINE T repeated_product(T x, u32 n) {
  T result = 1;
  for (; n; n >>= 1, x *= x)
    if (n & 1) result *= x;
  return result;
}

// pow may miss an exact result by a unit in the last place. Rounding errors grow with each product, though, and
// only a short significand has high powers that are exact.
template <class Real>
INLINE Real power(Real x, Real y) {
  const bool is_short = x == Real(__uint_as_float(__float_as_uint(float(x)) & 0xfff80000u));
  if (y >= 1 && y <= (is_short ? 16 : 4) && y == trunc(y)) return repeated_product(x, u32(y));
  if (y == Real(0.5) && x > 0) return sqrt(x);
  return x == 2 ? exp2(y) : pow(x, y);
}

// A signed overflow is undefined in C++, so int32 arithmetic works on unsigned values, which wrap.
INLINE u32 unsigned_size(int x) { return x < 0 ? 0u - u32(x) : u32(x); }

// Rounds down. Division by zero gives 0, and the lowest int32 by -1 wraps to itself.
INLINE int integer_quotient(int x, int y) {
  if (y == 0) return 0;
  const bool opposite = (x ^ y) < 0;
  // Rounding a negative quotient down rounds its size up. The sum stays below 2^32.
  const u32 size = (unsigned_size(x) + (opposite ? unsigned_size(y) - 1 : 0u)) / unsigned_size(y);
  return int(opposite ? 0u - size : size);
}

INLINE int integer_remainder(int x, int y) { return y == 0 ? 0 : int(u32(x) - u32(integer_quotient(x, y)) * u32(y)); }

// A negative power is the whole part of the true one, which is 0 unless x is 1 or -1.
INLINE int integer_power(int x, int y) {
  return y < 0 && unsigned_size(x) != 1 ? 0 : int(repeated_product(u32(x), unsigned_size(y)));
}
