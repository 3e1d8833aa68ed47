// Conversions between float32 and the half types, two to a word on the way in and one on the way out.
// None needs `shader-f16`.

fn from_float16_pairs(words: vec2u) -> vec4f {
  return vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
}

fn from_bfloat16_pairs(words: vec2u) -> vec4f {
  return bitcast<vec4f>(vec4u(words.x << 16u, words.x & 0xffff0000u, words.y << 16u, words.y & 0xffff0000u));
}

// Rounds to nearest even by hand, because pack2x16float leaves both rounding and overflow to the device.
fn to_float16(value: vec4f) -> vec4u {
  let bits = bitcast<vec4u>(value);
  let size = bits & vec4u(0x7fffffffu);
  // Rebias the exponent from 127 to 15, and round away 13 bits. A carry into the exponent is the right answer.
  let normal = (size - vec4u(0x38000000u - 0xfffu) + ((size >> vec4u(13u)) & vec4u(1u))) >> vec4u(13u);
  // Below 2^-14 the result counts units of 2^-24, and round() goes to even.
  let tiny = vec4u(round(bitcast<vec4f>(min(size, vec4u(0x38800000u))) * 0x1p24f));
  let finite = select(min(normal, vec4u(0x7c00u)), tiny, size < vec4u(0x38800000u));
  return select(finite, vec4u(0x7e00u), size > vec4u(0x7f800000u)) | ((bits >> vec4u(16u)) & vec4u(0x8000u));
}

fn to_bfloat16(value: vec4f) -> vec4u {
  let bits = bitcast<vec4u>(value);
  let rounded = (bits + vec4u(0x7fffu) + ((bits >> vec4u(16u)) & vec4u(1u))) >> vec4u(16u);
  return select(rounded, vec4u(0x7fc0u), (bits & vec4u(0x7fffffffu)) > vec4u(0x7f800000u));
}

// Whether the device's own packing takes ties to even, overflows to infinity and keeps subnormals and NaN, as many do.
// The factor comes from a parameter, so that the device answers and not its compiler.
fn packs_as_we_round() -> bool {
  let probes = vec4f(0x1.002p0f, 0x1.006p0f, 65520.0f, 0x1.8p-24f) * f32(min(p.grid_width, 1u));
  let special = pack2x16float(bitcast<vec2f>(vec2u(0x7fc00000u, 0xff800000u) * min(p.grid_width, 1u)));
  let kept = (special & 0x7fffu) > 0x7c00u && (special >> 16u) == 0xfc00u;
  return kept && pack2x16float(probes.xy) == 0x3c023c00u && pack2x16float(probes.zw) == 0x00027c00u;
}

// Two to a word on the way out.
fn to_float16_pairs(value: vec4f) -> vec2u {
  if (packs_as_we_round()) { return vec2u(pack2x16float(value.xy), pack2x16float(value.zw)); }
  // What is already rounded, and within the normal range, packs the same on every device.
  let bits = bitcast<vec4u>(value);
  let above = (bits << vec4u(1u)) - vec4u(0x71000000u);
  if (max(max(above.x, above.y), max(above.z, above.w)) < 0x8effe000u - 0x71000000u) {
    let rounded = bitcast<vec4f>((bits + vec4u(0xfffu) + ((bits >> vec4u(13u)) & vec4u(1u))) & vec4u(0xffffe000u));
    return vec2u(pack2x16float(rounded.xy), pack2x16float(rounded.zw));
  }
  let halves = to_float16(value);
  return halves.xz | (halves.yw << vec2u(16u));
}

fn to_bfloat16_pairs(value: vec4f) -> vec2u {
  let halves = to_bfloat16(value);
  return halves.xz | (halves.yw << vec2u(16u));
}
