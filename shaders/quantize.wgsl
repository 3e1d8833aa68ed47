// Rounds activations to int8 codes. A workgroup does one group of one row.
// A dispatch writes one buffer, so a first one finds the scales, and a second, with "scales" as an operand, the codes.
#include "common.wgsl"

// The quotient to the nearest float, so that ties are ties. WGSL's own may be off by 2.5 units in the last place.
fn divide(a: vec4f, b: f32) -> vec4f {
  let rough = a / b;
  return rough + fma(-rough, vec4f(b), a) / b;
}

// Four values from `col` on, with zeros past the end of the row.
fn values(at: Place, col: u32) -> vec4f {
  if (col >= p.k) { return vec4f(0.0); }
  let run = x_load(at.x + col * p.x_col, p.x_col, p.k - 1u - col);
  return select(vec4f(0.0), run, col + vec4u(0u, 1u, 2u, 3u) < vec4u(p.k));
}

var<workgroup> largest: atomic<u32>;

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let index = group_index(id);
  if (index >= p.groups) { return; }
  let at = locate(index / p.per_row);
  let group = index % p.per_row;
  let end = (group + 1u) * p.group_size;

#if "scales" in OPERANDS
  let scale = scales_data[at.scales + group];
  let usable = scale > 0u && scale < 0x7f800000u;
  for (var col = group * p.group_size + thread * 4u; col < end; col += ${4 * THREADS}u) {
    var codes = vec4i(0);
    if (usable) { codes = vec4i(clamp(round(divide(values(at, col), bitcast<f32>(scale))), vec4f(-p.largest), vec4f(p.largest))); }
    let bytes = (vec4u(codes) & vec4u(255u)) << vec4u(0u, 8u, 16u, 24u);
    out_put(at.out + col / 4u, bytes.x | bytes.y | bytes.z | bytes.w);
  }
#else
  // As integers, magnitudes keep their order, and an infinity or a NaN comes out on top.
  var sizes = vec4u(0u);
  for (var col = group * p.group_size + thread * 4u; col < end; col += ${4 * THREADS}u) {
    sizes = max(sizes, bitcast<vec4u>(values(at, col)) & vec4u(0x7fffffffu));
  }
  // Native wgpu does not clear workgroup memory as WGSL requires.
  if (thread == 0u) { atomicStore(&largest, 0u); }
  workgroupBarrier();
  atomicMax(&largest, max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
  workgroupBarrier();
  if (thread == 0u) {
    let size = atomicLoad(&largest);
    let scale = bitcast<u32>(divide(vec4f(bitcast<f32>(size)), p.largest).x);
    out_put(at.out + group, select(scale, 0x7fc00000u, size >= 0x7f800000u));
  }
#end
}
