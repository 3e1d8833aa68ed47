// Adds up the results of a product whose depths were split, in a fixed order, and finishes them.
//
// LANES  threads that share the parts of one run of four results
#include "common.wgsl"
#include "epilogue.wgsl"
#let RUNS = THREADS // LANES

#if LANES > 1
var<workgroup> partial: array<vec4f, ${THREADS}>;
#end

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let wanted = group_index(id) * ${RUNS}u + thread % ${RUNS}u;
  let run = min(wanted, p.runs - 1u);
  let lane = thread / ${RUNS}u;
  let col = (run % p.runs_per_row) * 4u;
  let row = (run / p.runs_per_row) % p.m;
  let at = locate(run / p.runs_per_row / p.m);

  // The parts of a row lie side by side, each padded to whole runs.
  let first = at.parts + row * p.parts_row + col;
  var sum = vec4f(0.0);
  for (var part = lane; part < p.splits; part += ${LANES}u) {
    sum += parts_load(first + part * p.runs_per_row * 4u, 1u, 3u);
  }
#if LANES > 1
  partial[thread] = sum;
  workgroupBarrier();
  if (lane > 0u) { return; }
#for other in range(1, LANES)
  sum += partial[thread + ${other * RUNS}u];
#end
#end
  if (wanted == run) { finish(at, row, col, sum); }
}
