// A formula with totals over the last axis. LANES threads share a row, and pass over it in runs of four.
//
// PASSES     for each pass that finds totals: its INPUTS and STEPS, as in elementwise.wgsl, and those totals
// LAST_PASS  the INPUTS and STEPS of the one that writes the OUTPUTS
// PER_ROW    those of them that hold one value for each row
#include "common.wgsl"
#include "functions.wgsl"

#if LANES > 1
var<workgroup> parts: array<u32, ${THREADS}>;
#end

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  // Threads past the last row must still reach every barrier, so they get a row of no length.
  let row = group_index(id) * ${THREADS // LANES}u + thread / ${LANES}u;
  let cols = select(0u, p.cols, row < p.rows);
  let at = locate(min(row, p.rows - 1u));
  let lane = thread % ${LANES}u;

#for INPUTS, STEPS, totals in PASSES
#for total in totals
  var partial_${total.value} = vec4(bitcast<${total.kind}>(p.start_${total.value}));
#end
  for (var col = lane * 4u; col < cols; col += ${4 * LANES}u) {
    let last = cols - 1u - col;
#include "steps.wgsl"
#for total in totals
#for i, part in enumerate("xyzw")
#let partial = f"partial_{total.value}.{part}"
    if (${i}u <= last) { ${partial} = ${total.function}(${partial}, ${total.term}.${part}); }
#end
#end
  }
#for total in totals
#let combine, partial, mine = total.function, f"partial_{total.value}", f"total_{total.value}"
  var ${mine} = ${combine}(${combine}(${partial}.x, ${partial}.y), ${combine}(${partial}.z, ${partial}.w));
#if LANES > 1
  parts[thread] = bitcast<u32>(${mine});
  workgroupBarrier();
  // Each level joins four lanes.
  for (var step = ${LANES // 4}u; step > 0u; step /= 4u) {
    if (lane < step) {
#let others = [f"bitcast<{total.kind}>(parts[thread + {i}u * step])" for i in (1, 2, 3)]
      ${mine} = ${combine}(${combine}(${mine}, ${others[0]}), ${combine}(${others[1]}, ${others[2]}));
      parts[thread] = bitcast<u32>(${mine});
    }
    workgroupBarrier();
  }
  ${mine} = bitcast<${total.kind}>(parts[thread - lane]);
  workgroupBarrier();
#end
  let ${total.value} = vec4(${mine});
#end
#end

#let INPUTS, STEPS = LAST_PASS
#let end = "min(cols, 1u)" if len(PER_ROW) == len(OUTPUTS) else "cols"
  for (var col = lane * 4u; col < ${end}; col += ${4 * LANES}u) {
    let last = cols - 1u - col;
#include "steps.wgsl"
#for name, value in OUTPUTS
#if name in PER_ROW
    if (col == 0u) { ${name}_store(at.${name}, 0u, 0u, ${value}); }
#else
    ${name}_store(at.${name} + col * p.${name}_col, p.${name}_col, last, ${value});
#end
#end
  }
}
