// Helpers for the WGSL expressions in linmat/core/scalars.py. A shader gets a math_*.wgsl only if it calls into it.
//
// A compiler may assume that no float is infinite or NaN, so those are recognised by their bits.

const INFINITY_BITS = 0x7f800000u;
const NAN_BITS = 0x7fc00000u;
const SIGN_BIT = 0x80000000u;
// The smallest normal number.
const SMALLEST_BITS = 0x00800000u;
// 2^-25. Below it, x + x² rounds to x.
const NEGLIGIBLE_BITS = 0x33000000u;

// A constant expression may not be infinite or NaN. A call is no constant expression.
fn from_bits(bits: u32) -> f32 {
  return bitcast<f32>(bits);
}

fn replaced(x: f32, bits: u32, condition: bool) -> f32 {
  return bitcast<f32>(select(bitcast<u32>(x), bits, condition));
}

// x itself, if it is below 10^38. A compiler may regroup sums and products, but not across this.
fn fenced(x: f32) -> f32 {
  return min(x, 1e38);
}

fn magnitude(x: f32) -> u32 {
  return bitcast<u32>(x) & 0x7fffffffu;
}

fn is_nan(x: f32) -> bool {
  return magnitude(x) > INFINITY_BITS;
}

fn is_finite(x: f32) -> bool {
  return magnitude(x) < INFINITY_BITS;
}

// An integer that sorts as x does. Comparing floats would take subnormals for zero on some devices.
fn ordinal(x: f32) -> i32 {
  return select(i32(magnitude(x)), -i32(magnitude(x)), bitcast<i32>(x) < 0);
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

fn with_sign_of(x: f32, size: f32) -> f32 {
  return bitcast<f32>(magnitude(size) | (bitcast<u32>(x) & SIGN_BIT));
}

fn signum(x: f32) -> f32 {
  return with_nan_of(x, x, select(with_sign_of(x, 1.0), 0.0, magnitude(x) == 0u));
}

// WGSL defines x / y only for |y| from 2^-126 to 2^126.
fn divided(x: f32, y: f32) -> f32 {
  if (magnitude(y) - SMALLEST_BITS < 0x7e000000u) { return x / y; }
  let sign_bit = (bitcast<u32>(x) ^ bitcast<u32>(y)) & SIGN_BIT;
  if (magnitude(y) == 0u || !is_finite(y)) {
    let meaningless = !ordered(x, y) || magnitude(x) == magnitude(y);
    return from_bits(select(select(0u, INFINITY_BITS, magnitude(y) == 0u) | sign_bit, NAN_BITS, meaningless));
  }
  if (!is_finite(x)) { return from_bits(magnitude(x) | sign_bit); }
  // Both are scaled toward 1. A subnormal's bits count units of 2^-149, so they give it times 2^23 with no flush.
  let bits = vec2u(magnitude(x), magnitude(y));
  let raised = select(bitcast<vec2f>(bits) * 0x1p23f, vec2f(bits) * 0x1p-126f, bits < vec2u(SMALLEST_BITS));
  let sizes = select(bitcast<vec2f>(bits) * 0.25, raised, bits.y < SMALLEST_BITS);
  return from_bits(magnitude(sizes.x / sizes.y) | sign_bit);
}

// Toward zero, to the nearest end of the range, and NaN to 0.
fn truncated(x: f32) -> i32 {
  let within = i32(clamp(x, -2147483648.0, 2147483520.0));
  return select(select(within, 2147483647, x >= 2147483648.0), 0, is_nan(x));
}

// The nearest whole number, for |x| under 2²², as a float and as an integer. GPUs are slow to round and to convert.
struct Whole {
  number: f32,
  bits: u32,
}

fn nearest_whole(x: f32) -> Whole {
  // The sum has no room for a fraction, and holds the integer in its low bits.
  let shifted = x + 0x1.8p23f;
  return Whole(fenced(shifted) - 0x1.8p23f, bitcast<u32>(shifted) - 0x4b400000u);
}

// WGSL's exp may be off by 2|x| units in the last place. With x = n·ln(2) + r, only a small r goes through it.
fn exponential(x: f32) -> f32 {
  let bounded = clamp(x, -87.33654, 88.72283);
  let n = nearest_whole(bounded * 1.44269504);
  // ln(2) in two parts, the first so short that its product with n is exact.
  let r = fenced(bounded - n.number * 0.693359375) + n.number * 2.12194440e-4;
  // Adding to the exponent's bits multiplies by 2ⁿ. What would be subnormal is 0.
  let y = select(bitcast<u32>(exp(r)) + (n.bits << 23u), 0u, x < -87.33654);
  let finite_or_not = select(y, INFINITY_BITS, x > 88.7228317);
  return bitcast<f32>(select(finite_or_not, bitcast<u32>(x), is_nan(x)));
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
