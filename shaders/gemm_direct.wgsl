// The product straight from storage. A thread computes 4×4 results by itself, so one workgroup does several small
// matrices of a batch, and no thread waits for another.
#include "common.wgsl"
#include "epilogue.wgsl"
#let B_GAP = 1
#for name in "ab"
#include "block.wgsl"
#end

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let block = group_index(id) * ${THREADS}u + thread;
  if (block >= p.blocks) { return; }
  let col = (block % p.tiles_across) * 4u;
  let row = ((block / p.tiles_across) % p.tiles_down) * 4u;
  let at = locate(block / p.tiles_across / p.tiles_down);

#for i in range(4)
  var sum${i} = vec4f(0.0);
#end
  for (var k = 0u; k < p.k; k += 4u) {
    let left = a_decode_edge(a_fetch_edge(at.a, row, k, p.k), k, p.k);
    let right = b_decode_edge(b_fetch_edge(at.b, col, k, p.k), k, p.k);
#for d in range(4)
#for i in range(4)
    sum${i} = fma(vec4f(left[${d}][${i}]), right[${d}], sum${i});
#end
#end
  }
#for i in range(4)
  finish(at, row + ${i}u, col, sum${i});
#end
}
