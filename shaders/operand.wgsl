// The binding of one operand, and access to a run of four elements in it: i, i + step, i + 2·step and i + 3·step.
//
// Only elements 0 to `last` of a run exist: a load repeats the last one, and a store leaves the others alone.
// A vector operand's runs are whole, contiguous and aligned, so each is one access.
// Loading is split into fetch and decode, so that a kernel can do other work while the bits are on their way.
// A wide operand is the same for runs of eight halves: a fetch gives all eight, and `.zwzw` of it decodes as the last four.
// Loads and stores are vec4f, or vec4i for int32 and bool.
#let half = operand.dtype.endswith("float16")
#let element_bits = 16 if half else 8 if operand.dtype == "bool" else 32
#let run_type = "vec4f" if "float" in operand.dtype else "vec4i"
#let per_word, ones = 32 // element_bits, f"{(1 << element_bits) - 1:#x}u"
// Several threads may write the parts of one word. With shader-f16, halves are elements of their own; else it takes atomics.
#let atomic = operand.atomic or (element_bits < 32 and operand.written and not operand.vector and not operand.f16)
#let word = {8: "u32", 16: "vec4u" if operand.wide else "vec2u", 32: "vec4u"}[element_bits]
#let word = word if operand.vector else "f16" if operand.f16 else "atomic<u32>" if atomic else "u32"

@group(0) @binding(${operand.binding})
var<storage, ${"read_write" if operand.written else "read"}> ${name}_data: array<${word}>;

#if operand.vector
fn ${name}_fetch(i: u32, step: u32, last: u32) -> vec4u {
  let bits = ${name}_data[i >> ${3 if operand.wide else 2}u];
#if element_bits == 8
  return (vec4u(bits) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(0xffu);
#else
  return vec4u(bits${", 0u, 0u" if word == "vec2u" else ""});
#end
}
#else
fn ${name}_bits(i: u32) -> u32 {
#if operand.f16
  return pack2x16float(vec2f(f32(${name}_data[i]), 0.0));
#elif atomic
  return (atomicLoad(&${name}_data[i / ${per_word}u]) >> (i % ${per_word}u * ${element_bits}u)) & ${ones};
#elif element_bits < 32
  return (${name}_data[i / ${per_word}u] >> (i % ${per_word}u * ${element_bits}u)) & ${ones};
#else
  return ${name}_data[i];
#end
}

fn ${name}_fetch(i: u32, step: u32, last: u32) -> vec4u {
  let at = vec4u(i) + min(vec4u(0u, 1u, 2u, 3u), vec4u(last)) * step;
  return vec4u(${name}_bits(at.x), ${name}_bits(at.y), ${name}_bits(at.z), ${name}_bits(at.w));
}
#end

fn ${name}_decode(bits: vec4u) -> ${run_type} {
#if not half
  return bitcast<${run_type}>(bits);
#elif operand.vector
  return from_${operand.dtype}_pairs(bits.xy);
#else
  return from_${operand.dtype}_pairs(bits.xz | (bits.yw << vec2u(16u)));
#end
}

fn ${name}_load(i: u32, step: u32, last: u32) -> ${run_type} {
  return ${name}_decode(${name}_fetch(i, step, last));
}

#if operand.written and operand.wide
fn ${name}_store_eight(i: u32, low: vec4f, high: vec4f) {
  ${name}_data[i >> 3u] = vec4u(to_${operand.dtype}_pairs(low), to_${operand.dtype}_pairs(high));
}
#elif operand.written
#if not operand.vector
fn ${name}_put(i: u32, bits: u32) {
#if operand.f16
  // The value is already rounded, so both conversions are exact.
  ${name}_data[i] = f16(unpack2x16float(bits).x);
#elif atomic
  // The rest of this word may be another thread's, or lie outside the view. Neither step disturbs it.
  let shift = i % ${per_word}u * ${element_bits}u;
  atomicAnd(&${name}_data[i / ${per_word}u], ~(${ones} << shift));
  atomicOr(&${name}_data[i / ${per_word}u], bits << shift);
#else
  ${name}_data[i] = bits;
#end
}
#end

fn ${name}_store(i: u32, step: u32, last: u32, value: ${run_type}) {
#if operand.vector and half
  ${name}_data[i >> 2u] = to_${operand.dtype}_pairs(value);
#elif operand.vector and element_bits == 8
  ${name}_data[i >> 2u] = u32(value.x | (value.y << 8u) | (value.z << 16u) | (value.w << 24u));
#elif operand.vector
  ${name}_data[i >> 2u] = bitcast<vec4u>(value);
#else
  let bits = ${f"to_{operand.dtype}" if half else "bitcast<vec4u>"}(value);
  ${name}_put(i, bits.x);
#for j in (1, 2, 3)
  if (last >= ${j}u) { ${name}_put(i + ${j}u * step, bits[${j}]); }
#end
#end
}
#end
