// The dot product of two words of four signed bytes. INTEGER_DOT says whether the device multiplies those itself.
fn dot_bytes(a: u32, b: u32) -> i32 {
#if INTEGER_DOT
  return dot4I8Packed(a, b);
#else
  let up = vec4u(24u, 16u, 8u, 0u);
  return dot(bitcast<vec4i>(vec4u(a) << up) >> vec4u(24u), bitcast<vec4i>(vec4u(b) << up) >> vec4u(24u));
#end
}
