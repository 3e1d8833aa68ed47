// A quantised layer's input, prepared and rounded with one scale for each row. A workgroup does a whole row, which is
// p.width long with its padding.
#include "common.wgsl"
#include "functions.wgsl"
#include "prologue.wgsl"
#include "rounding.wgsl"

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let row = group_index(id);
  if (row >= p.groups) { return; }
  prepare_input(row, 0u, thread);
  var sizes = vec4u(0u);
#for i in HELD
  let run${i} = prepared[slot_of(${i}u + thread)];
  sizes = max(sizes, sizes_of(run${i}));
#end
  let scale = shared_scale(thread, sizes);
  var at = origin();
  at.out += row * p.out_row;
  if (thread == 0u) { out_scales_put(at.out_scales + row * p.out_scales_row, scale); }
#for i in HELD
  write(at, 4u * (${i}u + thread), p.width, run${i}, scale);
#end
}
