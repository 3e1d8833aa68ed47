// Helpers for the WGSL expressions in linmat/core/scalars.py.
//
// A compiler may assume that no float is infinite or NaN, so those are recognised by their bits.

const INFINITY_BITS = 0x7f800000u;

fn magnitude(x: f32) -> u32 {
  return bitcast<u32>(x) & 0x7fffffffu;
}

fn is_nan(x: f32) -> bool {
  return magnitude(x) > INFINITY_BITS;
}

// Whether a comparison of the two has a meaning.
fn ordered(x: f32, y: f32) -> bool {
  return max(magnitude(x), magnitude(y)) <= INFINITY_BITS;
}

// `result`, unless x or y is NaN.
fn with_nan_of(x: f32, y: f32, result: f32) -> f32 {
  return bitcast<f32>(select(max(magnitude(x), magnitude(y)), bitcast<u32>(result), ordered(x, y)));
}

fn flip_sign(x: f32) -> f32 {
  return bitcast<f32>(bitcast<u32>(x) ^ 0x80000000u);
}

// Toward zero, to the nearest end of the range, and NaN to 0.
fn truncated(x: f32) -> i32 {
  let within = i32(clamp(x, -2147483648.0, 2147483520.0));
  return select(select(within, 2147483647, x >= 2147483648.0), 0, is_nan(x));
}

// WGSL's exp may be off by 2|x| units in the last place. With x = n·ln(2) + r, only a small r goes through it.
fn exponential(x: f32) -> f32 {
  let bounded = clamp(x, -104.0, 88.73);
  let n = round(bounded * 1.44269504);
  // ln(2) in two parts, the first so short that its product with n is exact. The clamp keeps the parts apart.
  let r = clamp(bounded - n * 0.693359375, -1.0, 1.0) + n * 2.12194440e-4;
  let half = i32(n) / 2;
  let y = ldexp(ldexp(exp(r), half), i32(n) - half);
  let unbounded = select(INFINITY_BITS, bitcast<u32>(x), is_nan(x));
  return bitcast<f32>(select(bitcast<u32>(y), unbounded, x > 88.7228317 || is_nan(x)));
}

// The exponent is never positive, so nothing overflows.
fn logistic(x: f32) -> f32 {
  let e = exp(-min(abs(x), 200.0));
  return select(1.0, e, x < 0.0) / (1.0 + e);
}

// The normal tail erfc(z)/2 is t·P(t - 1/2)·exp(-z²), with t = 2/(2+z). P interpolates at the Chebyshev points
// for z in [0, 10], with a relative error of 1.5e-7. Beyond that the tail is 0 in float32.
fn normal_cdf(x: f32) -> f32 {
  let z = min(abs(x) * 0.70710678, 11.0);
  let t = 2.0 / (2.0 + z);
  var series = -0.0298574595;
#for c in (0.0244543169, 0.0476605009, -0.0515570219, -0.0859262904, 0.0728736815, 0.279469191, 0.343580437, 0.255395689)
  series = fma(series, t - 0.5, ${c});
#end
  let tail = t * series * exp(-z * z);
  return select(1.0 - tail, tail, x < 0.0);
}
