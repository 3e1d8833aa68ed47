// Functions that level off. Near 0, their textbook forms subtract nearly equal numbers, so a series stands in there.

// e^x - 1 for |x| up to 80. With x = n·ln(2) + r, it is 2^n · (e^r - 1) + (2^n - 1).
fn moderate_expm1(x: f32) -> f32 {
  let n = nearest_whole(x * 1.44269504);
  let r = fenced(x - n.number * 0.693359375) + n.number * 2.12194440e-4;
  var series = ${1 / 5040};
#for factorial in (720, 120, 24, 6, 2)
  series = fma(series, r, ${1 / factorial});
#end
  let scale = bitcast<f32>((n.bits + 127u) << 23u);
  return fma(scale, fenced(fma(r * r, series, r)), fenced(scale - 1.0));
}

fn exponential_less_one(x: f32) -> f32 {
  if (magnitude(x) < NEGLIGIBLE_BITS) { return x; }
  if (is_nan(x) || x > 80.0) { return exponential(x); }
  return moderate_expm1(max(x, -20.0));
}

fn hyperbolic_tangent(x: f32) -> f32 {
  if (magnitude(x) < NEGLIGIBLE_BITS || is_nan(x)) { return x; }
  let t = moderate_expm1(2.0 * min(abs(x), 10.0));
  // Subtracting from 1 keeps a loose division from passing it.
  let large = t > 2.0;
  let ratio = select(t, 2.0, large) / (t + 2.0);
  return with_sign_of(x, select(ratio, 1.0 - ratio, large));
}

// Unlike `logistic`, it keeps its relative accuracy far into the lower tail.
fn sigmoid(x: f32) -> f32 {
  let e = exponential(-min(abs(x), 200.0));
  return with_nan_of(x, x, select(1.0, e, x < 0.0) / (1.0 + e));
}

fn error_function(x: f32) -> f32 {
  let size = min(abs(x), 5.0);
  // Taylor's series of erf(x) / x, whose terms are 2/√π · (-x²)^n / (n! · (2n + 1)).
  var series = 0.0;
#for divisor in (76204800, -6894720, 685440, -75600, 9360, -1320, 216, -42, 10, -3, 1)
  series = fma(series, size * size, ${1.1283791670955126 / divisor});
#end
  let beyond_one = 1.0 - 2.0 * normal_cdf(-1.41421356 * size);
  return with_nan_of(x, x, with_sign_of(x, select(beyond_one, size * series, size < 1.0)));
}
