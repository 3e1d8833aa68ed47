// Rounds activations, and finds their scales. A workgroup does one group of one row, and each thread RUNS runs of four
// at a time. It holds the first of them meanwhile, and reads any others twice.
#include "common.wgsl"
#include "rounding.wgsl"
#let TURN = 4 * THREADS * RUNS

// Four values from `col` on, with zeros from `end` on.
fn values(at: Place, col: u32, end: u32) -> vec4f {
  let first = min(col, (p.k - 1u) & ~3u);
  let run = x_load(at.x + first * p.x_col, p.x_col, p.k - 1u - first);
  return select(vec4f(0.0), run, col + vec4u(0u, 1u, 2u, 3u) < vec4u(min(end, p.k)));
}

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let index = group_index(id);
  if (index >= p.groups) { return; }
  let at = locate(index / p.per_row);
  let group = index % p.per_row;
  let first = group * p.group_size + thread * 4u;
  let end = (group + 1u) * p.group_size;

  var sizes = vec4u(0u);
#for i in range(RUNS)
  let held${i} = values(at, first + ${4 * THREADS * i}u, end);
  sizes = max(sizes, sizes_of(held${i}));
#end
  for (var col = first + ${TURN}u; col < end; col += ${TURN}u) {
#for i in range(RUNS)
    sizes = max(sizes, sizes_of(values(at, col + ${4 * THREADS * i}u, end)));
#end
  }
  let scale = shared_scale(thread, sizes);
  if (thread == 0u) { out_scales_put(at.out_scales + group, scale); }

#for i in range(RUNS)
  write(at, first + ${4 * THREADS * i}u, end, held${i}, scale);
#end
  for (var col = first + ${TURN}u; col < end; col += ${TURN}u) {
#for i in range(RUNS)
    let later${i} = values(at, col + ${4 * THREADS * i}u, end);
#end
#for i in range(RUNS)
    write(at, col + ${4 * THREADS * i}u, end, later${i}, scale);
#end
  }
}
