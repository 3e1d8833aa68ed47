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

// `finish` for COUNT columns of one matrix, or as many as exist, where alpha and beta are 1.
template <int COUNT>
INLINE void finish_run(const Params& p, i64 row, i64 col, float (&y)[COUNT]) {
  const int count = min(p.size[COL] - col, i64(COUNT));
  auto with_run = [&](int role, auto use) {
    const Operand& operand = p.operand[role];
    const i64 first = operand.offset + row * operand.step[ROW] + col * operand.step[COL];
    with_pointer<float>(p, role, [&](auto* data) { use(data + first, operand.step[COL]); });
  };
  auto add = [&](auto* run, i64 step) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) y[i] += widen(run[min(i, count - 1) * step]);
  };
  if (present(p, C)) with_run(C, add);
#pragma unroll
  for (int i = 0; i < COUNT; i++) y[i] = activate(y[i]);
  if (present(p, RESIDUAL)) with_run(RESIDUAL, add);
  with_run(OUT, [&](auto* run, i64 step) {
    if (COUNT == 4 && p.operand[OUT].vector) return store_run(run, y);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (i < count) narrow(run[i * step], y[i]);
  });
}
