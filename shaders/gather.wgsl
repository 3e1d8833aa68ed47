// Copies the rows of a table that ids name, or with TABLE == "out", copies into them. Each thread does a run of four.
// The table has p.length rows. One past the binding limit comes in parts, and each skips the ids of the other parts.
//
// WRAPS  whether negative ids count from the end
#include "common.wgsl"

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
#include "run.wgsl"
  let named = ids_data[at.ids];
#include "wrapped.wgsl"
  if (wrapped >= p.length) {
    out_faults_put(0u, 1u);
    out_faults_put(1u, named);
    out_faults_put(2u, p.length);
#if TABLE == "x"
    out_store(at.out + col * p.out_col, p.out_col, last, out_decode(vec4u(0u)));
#end
    return;
  }
  let row = wrapped - p.first_row;
  if (row >= p.rows) { return; }
#if "claims" in OPERANDS
  if (claims_data[p.claims_offset + row] != p.first_id + at.ids - p.ids_offset) { return; }
#end
  at.${TABLE} += row * p.${TABLE}_row;
  out_store(at.out + col * p.out_col, p.out_col, last, x_load(at.x + col * p.x_col, p.x_col, last));
}
