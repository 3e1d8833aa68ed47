// A formula of any operands at any strides. Each thread does a run of four along the last axis.
//
// INPUTS   for each of the first values, the operand or the parameter that holds it
// STEPS    for each later value, its name, its function, and the values that it takes
// OUTPUTS  each operand that is written, and its value
#include "common.wgsl"
#include "functions.wgsl"

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
#include "run.wgsl"

#include "steps.wgsl"
#for name, value in OUTPUTS
  ${name}_store(at.${name} + col * p.${name}_col, p.${name}_col, last, ${value});
#end
}
