// Copies, casts and arithmetic at any strides. Each thread does a run of four along the last axis.
//
// OP      "copy", "negative", "add", "subtract", "multiply" or "divide"
// INPUTS  their names. One that is not in OPERANDS is a constant in the parameters
#include "common.wgsl"

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
#include "run.wgsl"

#for name in INPUTS
#if name in OPERANDS
  let ${name} = ${name}_load(at.${name} + col * p.${name}_col, p.${name}_col, last);
#else
  let ${name} = vec4f(p.${name});
#end
#end

#if OP == "copy"
  let result = x0;
#elif OP == "negative"
  let result = bitcast<vec4f>(bitcast<vec4u>(x0) ^ vec4u(0x80000000u));
#else
  let result = x0 ${dict(add="+", subtract="-", multiply="*", divide="/")[OP]} x1;
#end
  out_store(at.out + col * p.out_col, p.out_col, last, result);
}
