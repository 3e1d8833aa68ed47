// Writes the weights that packed rows stand for. Each thread does a quad.
#include "common.wgsl"
#include "decoder.wgsl"

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  prepare_decoder(thread);
#if TABLE
  workgroupBarrier();
#end
  let quad = group_index(id) * ${THREADS}u + thread;
  if (group_index(id) >= p.groups || quad >= p.quads) { return; }
  let line = quad / p.quads_per_line;
  let col = (quad % p.quads_per_line) * 4u;
  let words = quad_fetch(line, col / 4u);
  let numbers = numbers_fetch(vec4u(line), group_of(col));
  let weights = add_group(vec4f(0.0), numbers, levels(Quad(words.x, 0u, words.y, 0u)), 1.0);
  out_store(p.out_offset + line * p.out_row + col * p.out_col, p.out_col, p.k - 1u - col, weights);
}
