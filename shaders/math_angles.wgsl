// Sine, cosine and tangent of any float. WGSL's own promise only 11 bits, and nothing beyond ±π.

// The angle quadrant · π/2 + rest, where |rest| is at most about π/4. Only the quadrant's last two bits matter.
struct Angle {
  quadrant: u32,
  rest: f32,
}

// The upper word of a · b, for an `a` of 24 bits.
fn upper_product(a: u32, b: u32) -> u32 {
  let low = (a & 0xffffu) * (b & 0xffffu);
  let middle = (a & 0xffffu) * (b >> 16u) + (low >> 16u);
  let carried = (a >> 16u) * (b & 0xffffu) + (middle & 0xffffu);
  return (a >> 16u) * (b >> 16u) + (middle >> 16u) + (carried >> 16u);
}

// 96 bits of 2/π, from bit `start` on. The binary point comes after bit 31.
fn bits_of_two_over_pi(start: u32) -> vec3u {
#let digits = "00000000 a2f9836e 4e441529 fc2757d1 f534ddc0 db629599 3c439041 fe5163ab".split()
  var words = vec4u();
#for first in range(5)
  if (start / 32u == ${first}u) { words = vec4u(${", ".join(f"0x{word}u" for word in digits[first : first + 4])}); }
#end
  let shift = start % 32u;
  return (words.xyz << vec3u(shift)) | ((words.yzw >> vec3u(1u)) >> vec3u(31u - shift));
}

// Payne and Hanek's reduction: x · 2/π modulo 4, in 64-bit fixed point. Earlier bits of 2/π only add whole turns.
fn large_angle(bits: u32) -> Angle {
  let significand = (bits & 0x7fffffu) | 0x800000u;
  let window = bits_of_two_over_pi((bits >> 23u) - 120u);
  let partial = significand * window.y;
  let low = partial + upper_product(significand, window.z);
  let high = significand * window.x + upper_product(significand, window.y) + u32(low < partial);
  let quadrant = (high + 0x20000000u) >> 30u;
  let fraction = vec2u(high - (quadrant << 30u), low);
  let negative = fraction.x >= SIGN_BIT;
  let size = vec2f(select(fraction, ~fraction, negative));
  let rest = (size.x + size.y * 0x1p-32f) * ${1.5707963267948966 / 2**30};
  return Angle(quadrant, select(rest, -rest, negative));
}

// Of |x|.
fn reduced_angle(x: f32) -> Angle {
  // From 12,288 on, the count of quadrants may have more than 13 bits.
  if (magnitude(x) >= 0x46400000u) { return large_angle(magnitude(x)); }
  let count = round(abs(x) * 0.636619772);
  var rest = abs(x);
  // π/2 in parts. All but the last have 11 bits, so their products with the count are exact.
#for part in "0x1.92p+0f 0x1.fb4p-12f 0x1.444p-24f 0x1.68cp-39f 0x1.1a6264p-54f".split()
  rest = fenced(rest - count * ${part});
#end
  return Angle(u32(count), rest);
}

// The sine and the cosine of |r| ≤ π/4, by Taylor's series.
fn sine_and_cosine(r: f32) -> vec2f {
  let z = r * r;
  let odd = fma(z, fma(z, fma(z, ${1 / 362880}, ${-1 / 5040}), ${1 / 120}), ${-1 / 6});
  let even = fma(z, fma(z, fma(z, ${1 / 40320}, ${-1 / 720}), ${1 / 24}), -0.5);
  return vec2f(fma(r * z, odd, r), fma(z, even, 1.0));
}

// sin(|x| + quadrants · π/2), with its sign flipped by `sign_bit`.
fn shifted_sine(x: f32, quadrants: u32, sign_bit: u32) -> f32 {
  let angle = reduced_angle(x);
  let quadrant = angle.quadrant + quadrants;
  let pair = sine_and_cosine(angle.rest);
  let value = select(pair.x, pair.y, (quadrant & 1u) != 0u);
  let bits = bitcast<u32>(value) ^ ((quadrant << 30u) & SIGN_BIT) ^ sign_bit;
  return from_bits(select(NAN_BITS, bits, is_finite(x)));
}

fn sine(x: f32) -> f32 {
  return shifted_sine(x, 0u, bitcast<u32>(x) & SIGN_BIT);
}

fn cosine(x: f32) -> f32 {
  return shifted_sine(x, 1u, 0u);
}

fn tangent(x: f32) -> f32 {
  let angle = reduced_angle(x);
  let pair = sine_and_cosine(angle.rest);
  let ratio = select(pair, vec2f(-pair.y, pair.x), (angle.quadrant & 1u) != 0u);
  let bits = bitcast<u32>(ratio.x / ratio.y) ^ (bitcast<u32>(x) & SIGN_BIT);
  return from_bits(select(NAN_BITS, bits, is_finite(x)));
}
