// Finishes attention whose keys were split. A workgroup does one row, whose p.splits parts lie side by side.
// Its threads form teams that are as wide as a value, and each team takes some of the parts.
#include "common.wgsl"
#include "attention_weights.wgsl"
#let RUNS = -(-VALUE_WIDTH // 4)
#let LANES = max(1 << (RUNS - 1).bit_length(), 16)
#let TEAMS = THREADS // LANES

var<workgroup> team_sums: array<vec4f, ${THREADS}>;
var<workgroup> team_weights: array<vec2f, ${TEAMS}>;

struct Part {
  sums: vec4f,
  largest: f32,
  total: f32,
}

fn joined(part: Part, sums: vec4f, weights: vec2f) -> Part {
  let largest = max(part.largest, weights.x);
  let mine = weight_of(part.largest, largest);
  let theirs = weight_of(weights.x, largest);
  return Part(mine * part.sums + theirs * sums, largest, mine * part.total + theirs * weights.y);
}

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  if (group_index(id) >= p.groups) { return; }
  let at = locate(group_index(id));
  let col = 4u * min(thread % ${LANES}u, ${RUNS - 1}u);
  var part = Part(vec4f(0.0), LOWEST, 0.0);
  for (var split = thread / ${LANES}u; split < p.splits; split += ${TEAMS}u) {
    let first = at.parts + split * ${4 * RUNS + 4}u;
    part = joined(part, parts_load(first + col, 1u, 3u), parts_load(first + ${4 * RUNS}u, 1u, 3u).xy);
  }
  team_sums[thread] = part.sums;
  if (thread % ${LANES}u == 0u) { team_weights[thread / ${LANES}u] = vec2f(part.largest, part.total); }
  workgroupBarrier();
  if (thread >= ${RUNS}u) { return; }
#for team in range(1, TEAMS)
  part = joined(part, team_sums[${team * LANES}u + thread], team_weights[${team}]);
#end
  out_store(at.out + col * p.out_col, p.out_col, ${VALUE_WIDTH - 1}u - col, average(part.sums, part.total));
}
