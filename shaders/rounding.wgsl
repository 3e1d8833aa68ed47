// A workgroup finds the scale of some activations, and writes them rounded.
//
// CODES  whether the results are whole numbers within ±p.largest: bytes, or halves if `out` is float16.
//        Otherwise they are float16, and the scale is the power of two that fits them into that type's range

// The quotient to the nearest float, so that ties are ties. WGSL's own may be off by 2.5 units in the last place.
fn divide(a: vec4f, b: f32) -> vec4f {
  let rough = a / b;
  return rough + fma(-rough, vec4f(b), a) / b;
}

// As integers, magnitudes keep their order, and an infinity or a NaN comes out on top.
fn sizes_of(run: vec4f) -> vec4u {
  return bitcast<vec4u>(run) & vec4u(0x7fffffffu);
}

// As bits.
fn scale_for(size: u32) -> u32 {
#if CODES
  return select(bitcast<u32>(divide(vec4f(bitcast<f32>(size)), p.largest).x), 0x7fc00000u, size >= 0x7f800000u);
#else
  return (max(size >> 23u, 15u) - 14u) << 23u;
#end
}

fn write(at: Place, col: u32, end: u32, run: vec4f, scale: u32) {
  if (col >= end) { return; }
#if CODES
  let usable = scale > 0u && scale < 0x7f800000u;
  let rounded = select(vec4f(0.0), clamp(round(divide(run, bitcast<f32>(scale))), vec4f(-p.largest), vec4f(p.largest)), usable);
#else
  let rounded = run * bitcast<f32>(0x7f000000u - scale);
#end
#if OPERANDS["out"].dtype == "float16"
  out_store(at.out + col, 1u, 3u, rounded);
#else
  let bytes = (vec4u(vec4i(rounded)) & vec4u(255u)) << vec4u(0u, 8u, 16u, 24u);
  out_put(at.out + col / 4u, bytes.x | bytes.y | bytes.z | bytes.w);
#end
}

var<workgroup> largest: atomic<u32>;

// From the largest sizes that each thread has met.
fn shared_scale(thread: u32, sizes: vec4u) -> u32 {
  // Native wgpu does not clear workgroup memory as WGSL requires.
  if (thread == 0u) { atomicStore(&largest, 0u); }
  workgroupBarrier();
  atomicMax(&largest, max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
  workgroupBarrier();
  return scale_for(atomicLoad(&largest));
}
