// The end of every product: out = activation(alpha · sum + beta · c) + residual.
#pragma once
#include "math.cuh"

constexpr int A = FIRST, B = SECOND, C = THIRD, RESIDUAL = FOURTH;
constexpr int ROW = AXES - 2, COL = AXES - 1;

// ACTIVATION is an expression in x, from the table of scalar functions.
template <class Real>
INLINE Real activate(Real x) { return ACTIVATION; }

// `place` is that of the result in its batch.
template <class Real>
INLINE void finish(const Params& p, Place place, i64 row, i64 col, Real sum) {
  place.advance(p, ROW, row);
  place.advance(p, COL, col);
  Real y = Real(p.alpha) * sum;
  if (present(p, C)) y += Real(p.beta) * load<Real>(p, C, place.at[C]);
  y = activate(y);
  if (present(p, RESIDUAL)) y += load<Real>(p, RESIDUAL, place.at[RESIDUAL]);
  store(p, place.at[OUT], y);
}
