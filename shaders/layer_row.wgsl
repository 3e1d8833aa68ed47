// One row through a whole quantised layer. A thread keeps UNROLL units of 32 inputs in registers, and the weights stream
// past them. In each of p.turns turns, each team of LANES threads does four columns. A turn's weights are on their way
// while the sums of the turn before are added up, and those of the first while the row is prepared.
//
// PIECES   1 if a unit lies within one group, else 2
// PREPARE  whether the row has yet to pass through prologue.wgsl
#include "common.wgsl"
#include "epilogue.wgsl"
#include "decoder.wgsl"
#include "prologue.wgsl"
#let UNITS, TEAMS = RUNS // 8, THREADS // LANES
#let HELPERS = min(LANES, 16)

var<workgroup> sums: array<vec4f, ${THREADS}>;

struct Fetched {
#for j in range(4)
  w${j}: Unit,
#end
#for piece in range(PIECES)
  numbers${piece}: Numbers,
#end
}

// Columns past the edge repeat the last, and are never stored.
fn fetch(col: u32, index: u32) -> Fetched {
  let cols = min(col + vec4u(0u, 1u, 2u, 3u), vec4u(p.n - 1u));
  let unit = min(index, ${UNITS - 1}u);
  var fetched: Fetched;
#for j in range(4)
  fetched.w${j} = unit_fetch(cols[${j}], unit);
#end
#for piece in range(PIECES)
  // A row's padding may lie past its last group.
  fetched.numbers${piece} = numbers_fetch(cols, group_of(min(32u * unit + ${16 * piece}u, p.k - 1u)));
#end
  return fetched;
}

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) invocation: u32) {
  // The mask shows the compiler that workgroup indices are in range, so that it drops their checks.
  let thread = invocation & ${THREADS - 1}u;
  let group = group_index(id);
  if (group >= p.groups) { return; }
  let lane = thread % ${LANES}u;
  let team_col = thread / ${LANES}u * 4u;
  var first_col = group * p.turns * ${4 * TEAMS}u;
#for u in range(UNROLL)
  var held${u} = fetch(first_col + team_col, ${u * LANES}u + lane);
#end
  prepare_decoder(thread);
#if PREPARE
  prepare_input(0u, 0u, thread);
#end
#for u, q in [(u, q) for u in range(UNROLL) for q in range(8)]
#if PREPARE
  let x${u}_${q} = prepared[9u * min(${u * LANES}u + lane, ${UNITS - 1}u) + ${q}u];
#else
  let x${u}_${q} = gated_run(0u, 8u * lane + ${8 * u * LANES + q}u);
#end
#end
#if not PREPARE
  workgroupBarrier();
#end

  for (var turn = 1u; turn <= p.turns; turn++) {
    var sum = vec4f(0.0);
#for u in range(UNROLL)
#for piece in range(PIECES)
#let quads = range(8 // PIECES * piece, 8 // PIECES * (piece + 1))
    if (${"true" if (u + 1) * LANES <= UNITS else f"{u * LANES}u + lane < {UNITS}u"}) {
      var dots = vec4f(0.0);
#for q, j in [(q, j) for q in quads for j in range(4)]
      let levels${q}_${j} = levels(${quad_of(f"held{u}.w{j}", q)});
#for d in range(4)
      dots[${j}] = fma(levels${q}_${j}[${d}], x${u}_${q}[${d}], dots[${j}]);
#end
#end
      sum = add_group(sum, held${u}.numbers${piece}, dots, dot(${" + ".join(f"x{u}_{q}" for q in quads)}, vec4f(1.0)));
    }
#end
    if (turn < p.turns) { held${u} = fetch(first_col + ${4 * TEAMS}u + team_col, ${u * LANES}u + lane); }
#end
    sums[thread] = sum;

    // HELPERS threads each add up some of a team's sums, and then one thread adds up theirs.
    workgroupBarrier();
    if (thread < ${TEAMS * HELPERS}u) {
      let first = thread / ${HELPERS}u * ${LANES}u + thread % ${HELPERS}u;
      var total = sums[first];
#for other in range(HELPERS, LANES, HELPERS)
      if (thread % ${HELPERS}u + ${other}u < ${LANES}u) { total += sums[first + ${other}u]; }
#end
      totals[thread] = total;
    }
    workgroupBarrier();
    if (thread < ${TEAMS}u) {
      finish(origin(), 0u, first_col + 4u * thread, ${" + ".join(f"totals[thread * {HELPERS}u + {other}u]" for other in range(HELPERS))});
    }
    first_col += ${4 * TEAMS}u;
  }
}
