// The binding of one operand, and access to a run of four elements in it: i, i + step, i + 2·step and i + 3·step.
//
// Only elements 0 to `last` of a run exist: a load repeats the last one, and a store leaves the others alone.
// A vector operand's runs are whole, contiguous and aligned, so each is one access.
// Loading is split into fetch and decode, so that a kernel can do other work while the bits are on their way.
// A wide operand is the same for runs of eight halves: a fetch gives all eight, and `.zwzw` of it decodes as the last four.
#let half = operand.dtype.endswith("float16")
// Two threads may write the halves of one word. With shader-f16 those are elements of their own; else it takes atomics.
#let atomic = half and operand.written and not operand.vector and not operand.f16
#let word = "vec2u" if half and not operand.wide else "vec4u"
#let word = word if operand.vector else "f16" if operand.f16 else "atomic<u32>" if atomic else "u32"

@group(0) @binding(${operand.binding})
var<storage, ${"read_write" if operand.written else "read"}> ${name}_data: array<${word}>;

#if operand.vector
fn ${name}_fetch(i: u32, step: u32, last: u32) -> vec4u {
  return vec4u(${name}_data[i >> ${3 if operand.wide else 2}u]${", 0u, 0u" if word == "vec2u" else ""});
}
#else
fn ${name}_bits(i: u32) -> u32 {
#if operand.f16
  return pack2x16float(vec2f(f32(${name}_data[i]), 0.0));
#elif atomic
  return (atomicLoad(&${name}_data[i >> 1u]) >> ((i & 1u) * 16u)) & 0xffffu;
#elif half
  return (${name}_data[i >> 1u] >> ((i & 1u) * 16u)) & 0xffffu;
#else
  return ${name}_data[i];
#end
}

fn ${name}_fetch(i: u32, step: u32, last: u32) -> vec4u {
  let at = vec4u(i) + min(vec4u(0u, 1u, 2u, 3u), vec4u(last)) * step;
  return vec4u(${name}_bits(at.x), ${name}_bits(at.y), ${name}_bits(at.z), ${name}_bits(at.w));
}
#end

fn ${name}_decode(bits: vec4u) -> vec4f {
#if not half
  return bitcast<vec4f>(bits);
#elif operand.vector
  return from_${operand.dtype}_pairs(bits.xy);
#else
  return from_${operand.dtype}_pairs(bits.xz | (bits.yw << vec2u(16u)));
#end
}

fn ${name}_load(i: u32, step: u32, last: u32) -> vec4f {
  return ${name}_decode(${name}_fetch(i, step, last));
}

#if operand.written
#if not operand.vector
fn ${name}_put(i: u32, bits: u32) {
#if operand.f16
  // The value is already rounded, so both conversions are exact.
  ${name}_data[i] = f16(unpack2x16float(bits).x);
#elif atomic
  // The other half of this word may be another thread's, or lie outside the view. Neither step disturbs it.
  let shift = (i & 1u) * 16u;
  atomicAnd(&${name}_data[i >> 1u], ~(0xffffu << shift));
  atomicOr(&${name}_data[i >> 1u], bits << shift);
#else
  ${name}_data[i] = bits;
#end
}
#end

fn ${name}_store(i: u32, step: u32, last: u32, value: vec4f) {
  let bits = ${f"to_{operand.dtype}" if half else "bitcast<vec4u>"}(value);
#if operand.vector
  ${name}_data[i >> 2u] = ${"bits.xz | (bits.yw << vec2u(16u))" if half else "bits"};
#else
  ${name}_put(i, bits.x);
#for j in (1, 2, 3)
  if (last >= ${j}u) { ${name}_put(i + ${j}u * step, bits[${j}]); }
#end
#end
}
#end
