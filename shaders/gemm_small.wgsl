// The product for small or shallow matrices, however many: each thread computes four results of one row by itself.
#include "common.wgsl"
#include "epilogue.wgsl"

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let run = group_index(id) * ${THREADS}u + thread;
  if (run >= p.blocks) { return; }
  let col = (run % p.tiles_across) * 4u;
  let row = (run / p.tiles_across) % p.m;
  let at = locate(run / p.tiles_across / p.m);

  var sum = vec4f(0.0);
  for (var k = 0u; k < p.k; k++) {
    let left = a_load(at.a + row * p.a_row + k * p.a_col, 0u, 0u);
    sum = fma(left, b_load(at.b + k * p.b_row + col * p.b_col, p.b_col, p.n - 1u - col), sum);
  }
  finish(at, row, col, sum);
}
