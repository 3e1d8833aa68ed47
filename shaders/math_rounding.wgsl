// Rounding to whole numbers, and division with a remainder. Like each math_*.wgsl, it needs only math.wgsl.

// A device may take a subnormal for zero. The normal number that this puts in its place rounds the same way.
fn lifted(x: f32) -> f32 {
  return with_sign_of(x, bitcast<f32>(max(magnitude(x), select(0u, SMALLEST_BITS, magnitude(x) != 0u))));
}

// `whole` is x after rounding. From 2^23 on, every float is whole already, and a zero keeps the sign of x.
fn as_rounded(x: f32, whole: f32) -> f32 {
  return replaced(with_sign_of(x, whole), bitcast<u32>(x), magnitude(x) >= 0x4b000000u);
}

struct Division {
  quotient: f32,
  remainder: f32,
  // Whether anything remains. A device may flush a tiny remainder to zero.
  inexact: bool,
}

// |x| by |y|, toward zero, for finite |x| ≥ |y| > 0. Long division of the significands keeps the remainder exact.
fn long_division(x: f32, y: f32) -> Division {
  let exponents = max(vec2u(magnitude(x), magnitude(y)) >> vec2u(23u), vec2u(1u));
  let significands = vec2u(magnitude(x), magnitude(y)) - ((exponents - vec2u(1u)) << vec2u(23u));
  var rest = significands.x;
  var places = exponents.x - exponents.y;
  var quotient = 0.0;
  loop {
    // A significand has 24 bits, which leaves room for 8 places at a time.
    let shift = min(places, 8u);
    let digit = (rest << shift) / significands.y;
    rest = (rest << shift) - digit * significands.y;
    quotient = quotient * f32(1u << shift) + f32(digit);
    places -= shift;
    if (places == 0u) { break; }
  }
  let unit = bitcast<f32>(exponents.y << 23u);
  return Division(quotient, fenced(f32(rest) * 0x1p-23f) * unit, rest != 0u);
}

// Python's divmod, for finite x, and y that is neither zero nor NaN.
fn floored_division(x: f32, y: f32) -> Division {
  var sizes = Division(0.0, bitcast<f32>(magnitude(x)), magnitude(x) != 0u);
  if (magnitude(x) >= magnitude(y)) { sizes = long_division(x, y); }
  let signs = bitcast<u32>(x) ^ bitcast<u32>(y);
  if (signs >= SIGN_BIT && sizes.inexact) {
    sizes = Division(sizes.quotient + 1.0, abs(y) - sizes.remainder, true);
  }
  let quotient = from_bits(magnitude(sizes.quotient) | (signs & SIGN_BIT));
  return Division(quotient, with_sign_of(y, sizes.remainder), sizes.inexact);
}

fn floored_quotient(x: f32, y: f32) -> f32 {
  if (magnitude(y) == 0u) { return divided(x, y); }
  if (!is_finite(x) || is_nan(y)) { return from_bits(NAN_BITS); }
  return floored_division(x, y).quotient;
}

fn floored_remainder(x: f32, y: f32) -> f32 {
  if (magnitude(y) == 0u || !is_finite(x) || is_nan(y)) { return from_bits(NAN_BITS); }
  return floored_division(x, y).remainder;
}
