// Attention for few rows, whose time goes into reading the keys and values once.
//
// For each tile of keys, four threads share a key's product with the queries. Then the threads form teams that are as
// wide as a value. Each team takes some keys of the tile and keeps a softmax of its own, and the end joins the teams.
#include "attention.wgsl"
#let LANES = max(1 << (VALUE_RUNS - 1).bit_length(), 8)
#let TEAMS = THREADS // LANES
#let KEYS = min(THREADS // 2, 16 * TEAMS)
#let EACH, TURNS = range(KEYS // TEAMS), range(-(-4 * KEYS // THREADS))
#let PITCH = RUNS + -RUNS % 4

var<workgroup> queries: array<vec4f, ${ROWS * PITCH}>;
// The quarters of each row's product with each key, and at the end each thread's sums.
var<workgroup> quarters: array<f32, ${4 * max(ROWS * KEYS, THREADS)}>;
var<workgroup> team_weights: array<vec2f, ${TEAMS}>;

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  if (group_index(id) >= p.groups) { return; }
  let job = job_of(group_index(id));
  let team = thread / ${LANES}u;
  let lane = thread % ${LANES}u;
  for (var i = thread; i < ${ROWS * PITCH}u; i += ${THREADS}u) {
    queries[i] = query_run(job, row_of(job, i / ${PITCH}u), i % ${PITCH}u);
  }
#for r in range(ROWS)
  let row${r} = row_of(job, ${r}u);
  let seen${r} = keys_seen(job, row${r});
  var largest${r} = LOWEST;
  var total${r} = 0.0;
  var sums${r} = vec4f(0.0);
#end

  let end = seen${ROWS - 1};
  for (var first = job.split * ${KEYS}u; first < end; first += p.splits * ${KEYS}u) {
    // All the loads start before any is waited for. Keys past the end may hold anything, so the last one stands in.
#for turn in TURNS
#for run in range(0, RUNS, 4)
    let k${turn}_${run} = k_run(job, min(first + ${turn * THREADS // 4}u + thread / 4u, end - 1u), ${run}u + thread % 4u);
#end
#end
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
    workgroupBarrier();
    for (var i = thread; i < ${ROWS * KEYS}u; i += ${THREADS}u) {
      let row = row_of(job, i / ${KEYS}u);
      let product = (quarters[4u * i] + quarters[4u * i + 1u]) + (quarters[4u * i + 2u] + quarters[4u * i + 3u]);
      quarters[4u * i] = score_of(job, row, keys_seen(job, row), first + i % ${KEYS}u, product);
    }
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

#for r in range(ROWS)
  workgroupBarrier();
#for i in range(4)
  quarters[${i * THREADS}u + thread] = sums${r}[${i}];
#end
  if (lane == 0u) { team_weights[team] = vec2f(largest${r}, total${r}); }
  workgroupBarrier();
  if (team == 0u) {
    var largest = LOWEST;
    for (var other = 0u; other < ${TEAMS}u; other++) { largest = max(largest, team_weights[other].x); }
    var total = 0.0;
    var sums = vec4f(0.0);
    for (var other = 0u; other < ${TEAMS}u; other++) {
      let shrink = weight_of(team_weights[other].x, largest);
      let theirs = other * ${LANES}u + lane;
      total += shrink * team_weights[other].y;
      sums += shrink * vec4f(${", ".join(f"quarters[{i * THREADS}u + theirs]" for i in range(4))});
    }
    finish(job, ${r}u, lane, sums, largest, total);
  }
#end
}
