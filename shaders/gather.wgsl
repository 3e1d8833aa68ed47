// Copies the rows of a table that ids name, or with TABLE == "out", copies into them. Each thread does a run of four.
// A table past the binding limit comes in parts, and each dispatch skips the ids of the other parts.
#include "common.wgsl"

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
#include "run.wgsl"
  let row = ids_data[at.ids] - p.first_row;
  if (row >= p.rows) { return; }
  at.${TABLE} += row * p.${TABLE}_row;
  out_store(at.out + col * p.out_col, p.out_col, last, x_load(at.x + col * p.x_col, p.x_col, last));
}
