// Attention for many rows. The queries stay in workgroup memory, and tiles of KEYS keys and then of values pass through.
//
// A team of eight threads owns some of the rows. Each of its threads has every eighth of their scores, and every eighth
// run of their sums. The team shares its largest scores and its weights through workgroup memory.
//
// UNROLL  how many runs of the depth, or of the weights, one turn of a loop takes
#include "attention.wgsl"
#let TEAMS = THREADS // 8
#let OWN, OWN_KEYS, OWN_RUNS = range(ROWS // TEAMS), range(KEYS // 8), range(-(-VALUE_RUNS // 8))
// Odd pitches put the rows on different memory banks.
#let PITCH, VALUE_PITCH, WEIGHT_PITCH = RUNS | 1, 8 * len(OWN_RUNS), KEYS // 4 + 1
#let TILES = dict(k=(RUNS, PITCH), v=(VALUE_RUNS, VALUE_PITCH))
#let SHARE = dict(k=range(0, KEYS * RUNS, THREADS), v=range(0, KEYS * VALUE_RUNS, THREADS))

var<workgroup> queries: array<vec4f, ${ROWS * PITCH}>;
var<workgroup> tile: array<vec4f, ${KEYS * max(PITCH, VALUE_PITCH)}>;
var<workgroup> weights: array<vec4f, ${ROWS * WEIGHT_PITCH}>;
// A number from each thread for each of its rows, four rows to an element.
#let QUADS = range(-(-len(OWN) // 4))
var<workgroup> offers: array<vec4f, ${len(QUADS) * TEAMS * 9}>;

#for name, (runs, pitch) in TILES.items()
// Run `i` of a tile. Keys past the end may hold anything, so the last one stands in. Spare threads repeat others' work.
fn ${name}_share(job: Job, first: u32, end: u32, i: u32) -> vec4u {
  return ${name}_run(job, min(first + i / ${runs}u % ${KEYS}u, end - 1u), i % ${runs}u);
}

fn ${name}_stash(i: u32, bits: vec4u) {
  tile[i / ${runs}u % ${KEYS}u * ${pitch}u + i % ${runs}u] = ${name}_decode(bits);
}
#end

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  if (group_index(id) >= p.groups) { return; }
  let job = job_of(group_index(id));
  let team = thread / 8u;
  let lane = thread % 8u;
  for (var i = thread; i < ${ROWS * RUNS}u; i += ${THREADS}u) {
    queries[i / ${RUNS}u * ${PITCH}u + i % ${RUNS}u] = query_run(job, row_of(job, i / ${RUNS}u), i % ${RUNS}u);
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
#let depths = max(n for n in range(1, UNROLL + 1) if RUNS % n == 0)
    for (var run = 0u; run < ${RUNS}u; run += ${depths}u) {
#for u in range(depths)
#for j in OWN_KEYS
      let k${u}_${j} = tile[lane * ${PITCH}u + run + ${8 * j * PITCH + u}u];
#end
#for r in OWN
      let q${u}_${r} = queries[team * ${PITCH}u + run + ${r * TEAMS * PITCH + u}u];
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
      let row${r} = row_of(job, ${r * TEAMS}u + team);
#for j in OWN_KEYS
      score${r}_${j} = score_of(job, row${r}, keys_seen(job, row${r}), first + ${8 * j}u + lane, score${r}_${j});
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
    offers[(${quad * TEAMS}u + team) * 9u + lane] = top${quad};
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
    top${quad} = max(top${quad}, offers[(${quad * TEAMS}u + team) * 9u + ${other}u]);
#end
    let shrink${quad} = exp(largest${quad} - top${quad});
    largest${quad} = top${quad};
    total${quad} *= shrink${quad};
#for r in OWN[4 * quad : 4 * quad + 4]
#for j in OWN_KEYS[::4]
    let found${r}_${j} = exp(vec4f(${", ".join(f"score{r}_{j + i}" for i in range(4))}) - top${quad}[${r % 4}]);
    total${quad}[${r % 4}] += (found${r}_${j}.x + found${r}_${j}.y) + (found${r}_${j}.z + found${r}_${j}.w);
    weights[team * ${WEIGHT_PITCH}u + lane + ${r * TEAMS * WEIGHT_PITCH + 2 * j}u] = found${r}_${j};
#end
#for c in OWN_RUNS
    sums${r}_${c} *= shrink${quad}[${r % 4}];
#end
#end
#end
    workgroupBarrier();

    // A run of weights is for keys that are eight apart.
#let turn = min(UNROLL, 8)
    for (var run = 0u; run < ${KEYS // 4}u; run += ${turn}u) {
      let first_value = (run / 8u * 32u + run % 8u) * ${VALUE_PITCH}u + lane;
#for u in range(turn)
#for r in OWN
      let weight${u}_${r} = weights[team * ${WEIGHT_PITCH}u + run + ${r * TEAMS * WEIGHT_PITCH + u}u];
#end
#for j in range(4)
#for c in OWN_RUNS
      let v${u}_${j}_${c} = tile[first_value + ${(8 * j + u) * VALUE_PITCH + 8 * c}u];
#for r in OWN
      sums${r}_${c} = fma(vec4f(weight${u}_${r}[${j}]), v${u}_${j}_${c}, sums${r}_${c});
#end
#end
#end
#end
    }
  }

#for quad in QUADS
  offers[(${quad * TEAMS}u + team) * 9u + lane] = total${quad};
#end
  workgroupBarrier();
#for quad in QUADS
  let whole${quad} = ${" + ".join(f"offers[({quad * TEAMS}u + team) * 9u + {other}u]" for other in range(8))};
#for r in OWN[4 * quad : 4 * quad + 4]
#for c in OWN_RUNS
  finish(job, ${r * TEAMS}u + team, ${8 * c}u + lane, sums${r}_${c}, largest${quad}[${r % 4}], whole${quad}[${r % 4}]);
#end
#end
#end
}
