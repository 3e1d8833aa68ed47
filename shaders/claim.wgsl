// Finds, for each row that ids name, the last of them that does. Only that one may write the row.
// Each thread does one id.
//
// CLEAR  whether to clear those rows' claims, which a dispatch before the one that makes them must do
#include "common.wgsl"

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let place = group_index(id) * ${THREADS}u + thread;
  if (place >= p.count) { return; }
  let named = ids_data[p.ids_offset + place];
#include "wrapped.wgsl"
  let row = wrapped - p.first_row;
  if (row >= p.rows) { return; }
#if CLEAR
  atomicStore(&out_data[p.out_offset + row], 0u);
#else
  atomicMax(&out_data[p.out_offset + row], p.first_id + place);
#end
}
