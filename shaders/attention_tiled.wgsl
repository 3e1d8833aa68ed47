// Attention for many rows. The queries stay in workgroup memory, and tiles of 32 keys and then of values pass through.
//
// A team of eight threads owns some of the rows. Each of its threads has every eighth of their scores, and every eighth
// run of their sums. The team shares its largest scores and its weights through workgroup memory.
//
// UNROLL  how many runs of the weights one turn of a loop takes: 1, 2, 4 or 8
// PACKED  whether the queries are vectors of halves that stay so, two runs to an element
#include "attention.wgsl"
#let KEYS, TEAMS = 32, THREADS // 8
#let OWN, OWN_KEYS, OWN_RUNS = range(ROWS // TEAMS), range(4), range(-(-VALUE_RUNS // 8))
#let QUADS = range(-(-len(OWN) // 4))
#let DEPTHS = UNROLL * len(OWN_RUNS)
#let TURNS = -(-RUNS // DEPTHS)
#let TILE_RUNS = dict(k=TURNS * DEPTHS, v=8 * len(OWN_RUNS))
#let SHARE = dict(k=range(0, KEYS * TILE_RUNS["k"], THREADS), v=range(0, KEYS * TILE_RUNS["v"], THREADS))

// What one team or one lane reads, by the turns of a loop. Within a turn the indices are constants, which need no
// bounds checks. The padding puts neighbours on different memory banks.
#let shapes = dict(Queries=(TURNS, (DEPTHS >> PACKED) * len(OWN)), Weights=(8 // UNROLL, UNROLL * len(OWN)))
#for name, (turns, runs) in dict(shapes, Column=(max(TURNS, 8 // UNROLL), 4 * DEPTHS)).items()
struct ${name} {
  at: array<array<${"vec4u" if PACKED and name == "Queries" else "vec4f"}, ${runs}>, ${turns}>,
  padding: vec4f,
}
#end
var<workgroup> queries: array<Queries, ${TEAMS}>;
var<workgroup> weights: array<Weights, ${TEAMS}>;
var<workgroup> tile: array<Column, 8>;
// A number from each thread of a team for each of its rows, four rows to an element.
var<workgroup> offers: array<array<vec4f, ${8 * len(QUADS) + 1}>, ${TEAMS}>;

#for name, runs in TILE_RUNS.items()
// Run `i` of a tile. Keys past the end may hold anything, so the last one stands in. Spare threads repeat others' work.
fn ${name}_share(job: Job, first: u32, end: u32, i: u32) -> vec4u {
  return ${name}_run(job, min(first + i / ${runs}u % ${KEYS}u, end - 1u), i % ${runs}u);
}

fn ${name}_stash(i: u32, bits: vec4u) {
  let key = i / ${runs}u % ${KEYS}u;
  let run = i % ${runs}u;
#if name == "k"
  tile[key % 8u].at[run / ${DEPTHS}u][key / 8u * ${DEPTHS}u + run % ${DEPTHS}u] = k_decode(bits);
#else
  let within = key / 8u * ${DEPTHS}u + key % ${UNROLL}u * ${len(OWN_RUNS)}u + run / 8u;
  tile[run % 8u].at[key % 8u / ${UNROLL}u][within] = v_decode(bits);
#end
}
#end

#if PACKED
// The bits of two runs of a query, with zeros past its end.
fn query_pair(job: Job, row: vec2u, pair: u32) -> vec4u {
  let runs = 2u * pair + vec4u(0u, 0u, 1u, 1u);
  let at = job.at.q + row.x * p.q_member + row.y * p.q_token + 4u * min(runs, vec4u(${RUNS - 1}u));
  return select(vec4u(0u), vec4u(q_fetch(at.x, 1u, 3u).xy, q_fetch(at.z, 1u, 3u).xy), runs < vec4u(${RUNS}u));
}
#end

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  if (group_index(id) >= p.groups) { return; }
  let job = job_of(group_index(id));
  // Neighbouring threads share their keys, and those two apart their queries. NVIDIA's GPUs read both twice as fast.
  let team = thread / 16u * 2u + thread % 2u;
  let lane = thread / 2u % 8u;
#for r in OWN
  let row${r} = row_of(job, ${r * TEAMS}u + team);
  let seen${r} = keys_seen(job, row${r});
#end
#let held = DEPTHS >> PACKED
  for (var i = lane; i < ${TURNS * held}u; i += 8u) {
#for r in OWN
    queries[team].at[i / ${held}u][${r * held}u + i % ${held}u] = ${"query_pair" if PACKED else "query_run"}(job, row${r}, i);
#end
  }
#for quad in QUADS
  var largest${quad} = vec4f(LOWEST);
  var total${quad} = vec4f(0.0);
#end
#for r in OWN
#for c in OWN_RUNS
  var sums${r}_${c} = vec4f(0.0);
#end
#end

  let end = keys_seen(job, row_of(job, ${ROWS - 1}u));
  let seen_by_all = ${"0u" if "mask" in OPERANDS else "keys_seen(job, row_of(job, 0u))"};
#for i in SHARE["k"]
  var next_k${i} = k_share(job, job.split * ${KEYS}u, max(end, 1u), ${i}u + thread);
#end
  for (var first = job.split * ${KEYS}u; first < end; first += p.splits * ${KEYS}u) {
    workgroupBarrier();
#for i in SHARE["k"]
    k_stash(${i}u + thread, next_k${i});
#end
#for i in SHARE["v"]
    let next_v${i} = v_share(job, first, end, ${i}u + thread);
#end
    workgroupBarrier();

#for r in OWN
#for j in OWN_KEYS
    var score${r}_${j} = 0.0;
#end
#end
    for (var turn = 0u; turn < ${TURNS}u; turn++) {
#for u in range(DEPTHS)
#for j in OWN_KEYS
      let k${u}_${j} = tile[lane].at[turn][${j * DEPTHS + u}];
#end
#for r in OWN
#if PACKED
      let q${u}_${r} = q_decode(queries[team].at[turn][${r * held + u // 2}].${"zwzw" if u % 2 else "xyxy"});
#else
      let q${u}_${r} = queries[team].at[turn][${r * held + u}];
#end
#for x in "xyzw"
#for j in OWN_KEYS
      score${r}_${j} = fma(q${u}_${r}.${x}, k${u}_${j}.${x}, score${r}_${j});
#end
#end
#end
#end
    }

    if (first + ${KEYS}u > seen_by_all) {
#for r in OWN
#for j in OWN_KEYS
      score${r}_${j} = score_of(job, row${r}, seen${r}, first + ${8 * j}u + lane, score${r}_${j});
#end
#end
    } else {
#for r in OWN
#for j in OWN_KEYS
      score${r}_${j} *= p.scale;
#end
#end
    }
#for quad in QUADS
    var top${quad} = largest${quad};
#for r in OWN[4 * quad : 4 * quad + 4]
#for j in OWN_KEYS
    top${quad}[${r % 4}] = max(top${quad}[${r % 4}], score${r}_${j});
#end
#end
    offers[team][${8 * quad}u + lane] = top${quad};
#end
    workgroupBarrier();

#for i in SHARE["v"]
    v_stash(${i}u + thread, next_v${i});
#end
#for i in SHARE["k"]
    next_k${i} = k_share(job, first + p.splits * ${KEYS}u, end, ${i}u + thread);
#end
#for quad in QUADS
#for other in range(8)
    top${quad} = max(top${quad}, offers[team][${8 * quad + other}]);
#end
    let shrink${quad} = exp(largest${quad} - top${quad});
    largest${quad} = top${quad};
    total${quad} *= shrink${quad};
#for r in OWN[4 * quad : 4 * quad + 4]
    let found${r} = exp(vec4f(${", ".join(f"score{r}_{j}" for j in OWN_KEYS)}) - top${quad}[${r % 4}]);
    total${quad}[${r % 4}] += (found${r}.x + found${r}.y) + (found${r}.z + found${r}.w);
    weights[team].at[lane / ${UNROLL}u][${r * UNROLL}u + lane % ${UNROLL}u] = found${r};
#for c in OWN_RUNS
    sums${r}_${c} *= shrink${quad}[${r % 4}];
#end
#end
#end
    workgroupBarrier();

    // A run of weights is for keys that are eight apart.
    for (var turn = 0u; turn < ${8 // UNROLL}u; turn++) {
#for u in range(UNROLL)
#for r in OWN
      let weight${u}_${r} = weights[team].at[turn][${r * UNROLL + u}];
#end
#for j in OWN_KEYS
#for c in OWN_RUNS
      let v${u}_${j}_${c} = tile[lane].at[turn][${j * DEPTHS + u * len(OWN_RUNS) + c}];
#for r in OWN
      sums${r}_${c} = fma(vec4f(weight${u}_${r}[${j}]), v${u}_${j}_${c}, sums${r}_${c});
#end
#end
#end
#end
    }
  }

#for quad in QUADS
  offers[team][${8 * quad}u + lane] = total${quad};
#end
  workgroupBarrier();
#for quad in QUADS
  let whole${quad} = ${" + ".join(f"offers[team][{8 * quad + other}]" for other in range(8))};
#for r in OWN[4 * quad : 4 * quad + 4]
#for c in OWN_RUNS
  finish(job, ${r * TEAMS}u + team, ${8 * c}u + lane, sums${r}_${c}, largest${quad}[${r % 4}], whole${quad}[${r % 4}]);
#end
#end
#end
}
