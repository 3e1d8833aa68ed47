// Attention for few rows, whose time goes into reading the keys and values once.
//
// For each tile of keys, four threads share a key's product with the queries. Then the threads form teams that are as
// wide as a value. Each team takes some keys of the tile and keeps a softmax of its own, and the end joins the teams.
#include "attention.wgsl"
#let LANES = max(1 << (VALUE_RUNS - 1).bit_length(), 16)
#let TEAMS = THREADS // LANES
#let KEYS = min(THREADS // 2, 16 * TEAMS)
#let EACH, TURNS = range(KEYS // TEAMS), range(-(-4 * KEYS // THREADS))
#let PITCH = RUNS + -RUNS % 4
#let KEY_LOADS = [(turn, run) for turn in TURNS for run in range(0, PITCH, 4)]

var<workgroup> queries: array<vec4f, ${ROWS * PITCH}>;
// The quarters of each row's product with each key, and at the end each thread's sums, two rows at a time.
var<workgroup> quarters: array<f32, ${4 * max(ROWS * KEYS, min(ROWS, 2) * THREADS)}>;
var<workgroup> team_weights: array<vec2f, ${ROWS * TEAMS}>;

fn join_teams(job: Job, r: u32, lane: u32) {
  var largest = LOWEST;
#for other in range(TEAMS)
  let weights${other} = team_weights[r * ${TEAMS}u + ${other}u];
  largest = max(largest, weights${other}.x);
#end
  var total = 0.0;
  var sums = vec4f(0.0);
  let first = r % 2u * ${4 * THREADS}u + lane;
#for other in range(TEAMS)
  let share${other} = weight_of(weights${other}.x, largest);
  total += share${other} * weights${other}.y;
  sums += share${other} * vec4f(${", ".join(f"quarters[first + {i * THREADS + other * LANES}u]" for i in range(4))});
#end
  finish(job, r, lane, sums, largest, total);
}

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  if (group_index(id) >= p.groups) { return; }
  let job = job_of(group_index(id));
  let team = thread / ${LANES}u;
  let lane = thread % ${LANES}u;
  let end = keys_seen(job, row_of(job, ${ROWS - 1}u));
  let start = job.split * ${KEYS}u;
  if (start >= end) {
    for (var r = team; r < ${ROWS}u; r += ${TEAMS}u) { finish(job, r, lane, vec4f(0.0), LOWEST, 0.0); }
    return;
  }

  // Each load starts long before its value is needed.
#for turn, run in KEY_LOADS
  var k${turn}_${run} = k_run(job, min(start + ${turn * THREADS // 4}u + thread / 4u, end - 1u), ${run}u + thread % 4u);
#end
  for (var i = thread; i < ${ROWS * PITCH}u; i += ${THREADS}u) {
    queries[i] = query_run(job, row_of(job, i / ${PITCH}u), i % ${PITCH}u);
  }
  // This thread finishes the scores of one key for every so many rows.
#let SCORED = range(0, ROWS * KEYS, THREADS)
#for i in SCORED
  let row${i} = row_of(job, (${i}u + thread) / ${KEYS}u);
#end
#for r in range(ROWS)
  var largest${r} = LOWEST;
  var total${r} = 0.0;
  var sums${r} = vec4f(0.0);
#end

  for (var first = start; first < end; first += p.splits * ${KEYS}u) {
    // Keys past the end may hold anything, so the last one stands in.
#for j in EACH
    let v${j} = v_run(job, min(first + ${j * TEAMS}u + team, end - 1u), lane);
#end
    workgroupBarrier();
#for turn in TURNS
#for r in range(ROWS)
    if (${turn * THREADS}u + thread < ${4 * KEYS}u) {
      var product = vec4f(0.0);
#for run in range(0, RUNS, 4)
      product += queries[${r * PITCH + run}u + thread % 4u] * k_decode(k${turn}_${run});
#end
      quarters[${r * 4 * KEYS + turn * THREADS}u + thread] = (product.x + product.y) + (product.z + product.w);
    }
#end
#end
    let next = first + p.splits * ${KEYS}u + thread / 4u;
#for turn, run in KEY_LOADS
    k${turn}_${run} = k_run(job, min(next + ${turn * THREADS // 4}u, end - 1u), ${run}u + thread % 4u);
#end
    workgroupBarrier();
#for i in SCORED
    if (${i}u + thread < ${ROWS * KEYS}u) {
      let at = 4u * (${i}u + thread);
      let product = (quarters[at] + quarters[at + 1u]) + (quarters[at + 2u] + quarters[at + 3u]);
      quarters[at] = score_of(job, row${i}, keys_seen(job, row${i}), first + thread % ${KEYS}u, product);
    }
#end
    workgroupBarrier();

#for r in range(ROWS)
    {
      let before = largest${r};
#for j in EACH
      let score${j} = quarters[4u * (${r * KEYS + j * TEAMS}u + team)];
      largest${r} = max(largest${r}, score${j});
#end
      let shrink = weight_of(before, largest${r});
      total${r} *= shrink;
      sums${r} *= shrink;
#for j in EACH
      let weight${j} = weight_of(score${j}, largest${r});
      total${r} += weight${j};
      sums${r} += weight${j} * v_decode(v${j});
#end
    }
#end
  }

#for pair in range(0, ROWS, 2)
  workgroupBarrier();
#for r in range(ROWS)[pair : pair + 2]
#for i in range(4)
  quarters[${(r % 2 * 4 + i) * THREADS}u + thread] = sums${r}[${i}];
#end
  if (lane == 0u) { team_weights[${r * TEAMS}u + team] = vec2f(largest${r}, total${r}); }
#end
  workgroupBarrier();
  if (team < ${min(ROWS, 2)}u) { join_teams(job, ${pair}u + team, lane); }
#end
}
