// A quantised layer's input, prepared for its product. A workgroup does one of a row's p.stretches stretches.
#include "common.wgsl"
#include "functions.wgsl"
#include "prologue.wgsl"

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let group = group_index(id);
  if (group >= p.groups) { return; }
  let row = group / p.stretches;
  let first = group % p.stretches * ${RUNS}u;
  prepare_input(row, first, thread);
  let col = 4u * (first + thread);
  if (col < p.k) { out_store(p.out_offset + row * p.out_row + col, 1u, p.k - 1u - col, prepared[slot_of(thread)]); }
}
