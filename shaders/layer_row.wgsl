// One row through a whole quantised layer that is small, so that its time is that of waiting for memory. A workgroup
// asks for all its weights at once, and prepares the row while they come. Each team of LANES threads does four columns,
// and each of its threads UNROLL units of 32 depths.
//
// PIECES  1 if a unit lies within one group, else 2
#include "common.wgsl"
#include "epilogue.wgsl"
#include "decoder.wgsl"
#include "prologue.wgsl"
#let UNITS, TEAMS, HELPERS = RUNS // 8, THREADS // LANES, min(LANES, 8)

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) invocation: u32) {
  // The mask shows the compiler that workgroup indices are in range, so that it drops their checks.
  let thread = invocation & ${THREADS - 1}u;
  let group = group_index(id);
  if (group >= p.groups) { return; }
  let lane = thread % ${LANES}u;
  let team = thread / ${LANES}u;
  let col = (group * ${TEAMS}u + team) * 4u;
  // Columns past the edge repeat the last, and are never stored.
  let cols = min(col + vec4u(0u, 1u, 2u, 3u), vec4u(p.n - 1u));
#for u in range(UNROLL)
  let unit${u} = min(${u * LANES}u + lane, ${UNITS - 1}u);
#for j in range(4)
  let w${u}_${j} = unit_fetch(cols[${j}], unit${u});
#end
#for piece in range(PIECES)
  // A row's padding may lie past its last group.
  let numbers${u}_${piece} = numbers_fetch(cols, group_of(min(32u * unit${u} + ${16 * piece}u, p.k - 1u)));
#end
#end
  prepare_decoder(thread);
  prepare_input(0u, 0u, thread);

  var sum = vec4f(0.0);
#for u, piece in [(u, piece) for u in range(UNROLL) for piece in range(PIECES)]
  if (${u * LANES}u + lane < ${UNITS}u) {
    var dots = vec4f(0.0);
    var x_sums = vec4f(0.0);
#for q in range(8 // PIECES * piece, 8 // PIECES * (piece + 1))
    let x${q} = prepared[9u * unit${u} + ${q}u];
    x_sums += x${q};
#for j in range(4)
    let levels${q}_${j} = levels(${quad_of(f"w{u}_{j}", q)});
#for d in range(4)
    dots[${j}] = fma(levels${q}_${j}[${d}], x${q}[${d}], dots[${j}]);
#end
#end
#end
    sum = add_group(sum, numbers${u}_${piece}, dots, dot(x_sums, vec4f(1.0)));
  }
#end

  // A team's first lanes each add up some of its sums, and then the very first adds up theirs.
  totals[thread] = sum;
  workgroupBarrier();
  if (lane < ${HELPERS}u && team < ${TEAMS}u) {
#for other in range(HELPERS, LANES, HELPERS)
    if (lane + ${other}u < ${LANES}u) { sum += totals[thread + ${other}u]; }
#end
    totals[thread] = sum;
  }
  workgroupBarrier();
  if (lane == 0u && team < ${TEAMS}u) {
    finish(origin(), 0u, col, ${" + ".join(f"totals[thread + {other}u]" for other in range(HELPERS))});
  }
}
