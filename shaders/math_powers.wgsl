// Roots, logarithms and powers. WGSL's own have no bound on their relative error near 1, and no special values.
//
// Rare arguments take a branch of their own, which keeps the usual ones as cheap as a copy.

// The leading 12 bits. The product of two such numbers is exact, whether or not the device fuses its fma.
fn leading(x: f32) -> f32 {
  return bitcast<f32>(bitcast<u32>(x) & 0xfffff000u);
}

// Whether x is positive and finite, and its bits are at least `lowest`.
fn is_ordinary(x: f32, lowest: u32) -> bool {
  return bitcast<u32>(x) - lowest < INFINITY_BITS - lowest;
}

// |x| · 2^64 for a small x. A device may take a subnormal for zero, so that one is read as an integer.
fn enlarged(x: f32) -> f32 {
  return select(abs(x) * 0x1p64f, f32(magnitude(x)) * 0x1p-85f, magnitude(x) < SMALLEST_BITS);
}

// The correction makes the root of a perfect square exact.
fn corrected_root(x: f32) -> f32 {
  let rough = sqrt(x);
  // It stays below the root, or the square of it could overflow.
  let head = leading(0.9999 * rough);
  return head + fenced(x - head * head) / (rough + head);
}

fn square_root(x: f32) -> f32 {
  // Below 2^-63, the correction could underflow.
  if (is_ordinary(x, 0x20000000u)) { return corrected_root(x); }
  if (is_ordinary(x, 1u)) { return corrected_root(enlarged(x)) * 0x1p-32f; }
  return replaced(x, NAN_BITS, bitcast<u32>(x) > SIGN_BIT);
}

fn inverse_root(x: f32) -> f32 {
  if (is_ordinary(x, SMALLEST_BITS)) { return inverseSqrt(x); }
  if (is_ordinary(x, 1u)) { return inverseSqrt(enlarged(x)) * 0x1p32f; }
  let of_zero = bitcast<u32>(x) | INFINITY_BITS;
  let of_others = select(NAN_BITS, 0u, bitcast<u32>(x) == INFINITY_BITS);
  return from_bits(select(of_others, of_zero, magnitude(x) == 0u));
}

// The number (1 + fraction) · 2^exponent, where 1 + fraction is between √½ and √2.
struct Factored {
  fraction: f32,
  exponent: f32,
}

// Of |x|, which is finite and not zero.
fn factored(x: f32) -> Factored {
  var bits = magnitude(x);
  var bias = 0.0;
  if (bits < SMALLEST_BITS) {
    bits = bitcast<u32>(enlarged(x));
    bias = 64.0;
  }
  let exponent = (i32(bits) - 0x3f3504f3) >> 23u;
  let significand = bitcast<f32>(bits - (u32(exponent) << 23u));
  return Factored(fenced(significand - 1.0), f32(exponent) - bias);
}

// With s = f / (2 + f), ln(1 + f) is 2s + s · log_series(s²).
fn log_series(z: f32) -> f32 {
  return z * fma(z, fma(z, fma(z, fma(z, ${2 / 11}, ${2 / 9}), ${2 / 7}), ${2 / 5}), ${2 / 3});
}

// ln(1 + f) for a `Factored` fraction. 2s is written as f - s·f, so that the division only touches the smaller term.
fn log_near_one(f: f32) -> f32 {
  let s = f / (2.0 + f);
  return f - fenced(s * (f - log_series(s * s)));
}

// To the base in which 2 and e have the given logarithms.
fn logarithm(x: f32, of_two: f32, of_e: f32) -> f32 {
  if (!is_ordinary(x, 1u)) {
    let of_others = select(NAN_BITS, INFINITY_BITS, bitcast<u32>(x) == INFINITY_BITS);
    return from_bits(select(of_others, SIGN_BIT | INFINITY_BITS, magnitude(x) == 0u));
  }
  let parts = factored(x);
  return fma(parts.exponent, of_two, log_near_one(parts.fraction) * of_e);
}

fn log_of_one_plus(x: f32) -> f32 {
  if (magnitude(x) < NEGLIGIBLE_BITS || bitcast<u32>(x) == INFINITY_BITS) { return x; }
  if (!is_finite(x) || x <= -1.0) {
    return from_bits(select(NAN_BITS, SIGN_BIT | INFINITY_BITS, bitcast<u32>(x) == bitcast<u32>(-1.0f)));
  }
  let parts = factored(1.0 + x);
  // Near 0, the sum has lost digits that x still has.
  let fraction = select(parts.fraction, x, parts.exponent == 0.0);
  return fma(parts.exponent, 0.693147181, log_near_one(fraction));
}

// log2|x| as 12 leading bits and the rest, about 29 bits in all. A power multiplies its error by up to 128.
fn long_log2(x: f32) -> vec2f {
  let parts = factored(x);
  let f = parts.fraction;
  let inverse = 1.0 / (2.0 + f);
  let s_head = leading(f * inverse);
  let residual = fenced(fenced(f - 2.0 * s_head) - s_head * leading(f)) - s_head * fenced(f - leading(f));
  let s_rest = residual * inverse;
  let s = fenced(s_head + s_rest);
  // 2 / ln(2) is 2.884765625, which has 12 bits, and 6.24456778e-4.
  let head = fenced(2.884765625 * s_head);
  let rest = fenced(6.24456778e-4 * s_head + 2.88539008 * s_rest + 1.44269504 * s * log_series(s * s));
  let total = leading(parts.exponent + head + rest);
  return vec2f(total, fenced(fenced(parts.exponent - total) + head) + rest);
}

// |x|^y, for a finite x that is not zero, and |y| up to 2^40.
fn positive_power(x: f32, y: f32) -> f32 {
  let log_x = long_log2(x);
  let head = fenced(leading(y) * log_x.x);
  let rest = fenced(fenced(y - leading(y)) * log_x.x + y * log_x.y);
  let n = round(head + rest);
  if (n > 128.0 || n < -151.0) { return from_bits(select(0u, INFINITY_BITS, n > 0.0)); }
  let significand = exp2(fenced(head - n) + rest);
  if (n < -125.0) { return fenced(ldexp(significand, i32(n) + 64)) * 0x1p-64f; }
  return from_bits(min(bitcast<u32>(significand) + (u32(i32(n)) << 23u), INFINITY_BITS));
}

// For n from 1 to 16. The result is exact if a float holds it.
fn repeated_product(x: f32, n: u32) -> f32 {
  var result = 1.0;
  var square = x;
  for (var rest = n; rest > 1u; rest >>= 1u) {
    result *= select(1.0, square, (rest & 1u) != 0u);
    square *= square;
  }
  return result * square;
}

fn power(x: f32, y: f32) -> f32 {
  // Every exponent from 2^40 on acts as infinity does: it is even, and takes all but 1 out of range.
  let bounded = with_sign_of(y, bitcast<f32>(min(magnitude(y), 0x53800000u)));
  let whole = bounded == trunc(bounded);
  // Rounding errors grow with each product, and only a short significand has high powers that are exact.
  let most = select(4.0, 16.0, (bitcast<u32>(x) & 0x7ffffu) == 0u);
  if (whole && bounded >= 1.0 && bounded <= most) { return repeated_product(x, u32(bounded)); }
  if (is_ordinary(x, 1u) && !is_nan(y)) {
    if (bounded == 0.5) { return square_root(x); }
    return positive_power(x, bounded);
  }

  if (magnitude(y) == 0u || bitcast<u32>(x) == bitcast<u32>(1.0f)) { return 1.0; }
  if (!ordered(x, y)) { return from_bits(NAN_BITS); }
  let odd = whole && 0.5 * bounded != trunc(0.5 * bounded);
  let sign_bit = select(0u, bitcast<u32>(x) & SIGN_BIT, odd);
  if (magnitude(x) == 0u || !is_finite(x)) {
    let infinite = (magnitude(x) == 0u) == (bitcast<u32>(y) >= SIGN_BIT);
    return from_bits(select(0u, INFINITY_BITS, infinite) | sign_bit);
  }
  return from_bits(select(NAN_BITS, bitcast<u32>(positive_power(x, bounded)) | sign_bit, whole));
}
