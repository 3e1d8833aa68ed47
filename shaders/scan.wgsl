// Cumulative sums. Each team does a row, and each of its threads RUNS runs of four that follow one another.
//
// TERMS  the dtype of the sums
#include "common.wgsl"
#include "team.wgsl"
#let kind = "f32" if TERMS == "float32" else "i32"

var<workgroup> totals: array<${kind}, ${THREADS}>;

// The sum of the totals of the lanes before this one. Each step doubles the number of lanes that a sum covers.
fn before_lane(thread: u32, lane: u32, own: ${kind}) -> ${kind} {
  var total = own;
  totals[thread] = total;
  workgroupBarrier();
  for (var reach = 1u; reach < p.lanes; reach *= 2u) {
    if (lane >= reach) { total += totals[thread - reach * p.spacing]; }
    workgroupBarrier();
    totals[thread] = total;
    workgroupBarrier();
  }
  if (lane == 0u) { return ${kind}(0); }
  return totals[thread - p.spacing];
}

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  // Threads past the last team must still reach every barrier, so they get a row of no length.
  let me = member_of(group_index(id), thread);
  let count = select(0u, p.length, me.team < p.teams);
  let at = locate(min(me.team, p.teams - 1u));

  // What lies past the end of the row only reaches sums that are not stored.
  var total = ${kind}(0);
#for r in range(RUNS)
  let col${r} = me.lane * ${4 * RUNS}u + ${4 * r}u;
  var sums${r}: vec4<${kind}>;
  if (col${r} < count) {
    let x = vec4<${kind}>(x_load(at.x + col${r} * p.x_col, p.x_col, count - 1u - col${r}));
    let through = total + vec4(x.x, x.x + x.y, x.x + x.y + x.z, x.x + x.y + x.z + x.w);
    sums${r} = select(through, vec4(total, through.xyz), p.exclusive != 0u);
    total = through.w;
  }
#end

  let before = before_lane(thread, me.lane, total);
#for r in range(RUNS)
  if (col${r} < count) {
    let sums = ${"carry_load(at.carry, 0u, 0u) + " * ("carry" in OPERANDS)}(before + sums${r});
    out_store(at.out + col${r} * p.out_col, p.out_col, count - 1u - col${r}, sums);
  }
#end
}
