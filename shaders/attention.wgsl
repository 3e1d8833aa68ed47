// What the attention shaders share. A row is one query of one head. The rows of all the heads that share keys are taken
// together, query by query, and a workgroup does ROWS of them. With p.splits, it takes every p.splits-th tile of keys.
//
// WIDTH, VALUE_WIDTH  of a key and of a value
// SPLIT               whether "out" gets a part for each split, which attention_join.wgsl finishes
#include "common.wgsl"
#include "attention_weights.wgsl"
#let RUNS, VALUE_RUNS = -(-WIDTH // 4), -(-VALUE_WIDTH // 4)

struct Job {
  at: Place,
  first_row: u32,
  split: u32,
  length: u32,
}

fn job_of(group: u32) -> Job {
  let tile = group / p.splits % p.tiles;
  let at = locate(group / p.splits / p.tiles);
#if "length" in OPERANDS
  var length = length_data[at.length];
  if (length > p.capacity) {
    out_faults_put(0u, 2u);
    out_faults_put(1u, length);
    out_faults_put(2u, p.capacity);
    length = 0u;
  }
#else
  let length = p.capacity;
#end
  // The last queries see the most keys, so they start first.
  return Job(at, (p.tiles - 1u - tile) * ${ROWS}u, group % p.splits, length);
}

// Row `i` of the job as its head within the group and its query. Those past the last repeat it.
fn row_of(job: Job, i: u32) -> vec2u {
  let row = min(job.first_row + i, p.rows - 1u);
  return vec2u(row % p.members, row / p.members);
}

// How many of the keys in the bindings a row sees.
fn keys_seen(job: Job, row: vec2u) -> u32 {
  let unseen = p.first_key + p.causal * (p.later - row.y);
  return min(job.length - min(job.length, unseen), p.keys);
}

// A run of a query, with zeros past its end.
fn query_run(job: Job, row: vec2u, run: u32) -> vec4f {
  let col = 4u * min(run, ${RUNS - 1}u);
  let values = q_load(job.at.q + row.x * p.q_member + row.y * p.q_token + col * p.q_col, p.q_col, ${WIDTH - 1}u - col);
  return select(vec4f(0.0), values, 4u * run + vec4u(0u, 1u, 2u, 3u) < vec4u(${WIDTH}u));
}

#for name, width in (("k", WIDTH), ("v", VALUE_WIDTH))
fn ${name}_run(job: Job, key: u32, run: u32) -> vec4u {
  let col = 4u * min(run, ${(width - 1) // 4}u);
  let step = ${"1u" if OPERANDS[name].vector else f"p.{name}_col"};
  return ${name}_fetch(job.at.${name} + key * p.${name}_token + col * step, step, ${width - 1}u - col);
}
#end

// The score of a key, from its product with the query, for a row that sees `seen` keys.
fn score_of(job: Job, row: vec2u, seen: u32, key: u32, product: f32) -> f32 {
#if "mask" in OPERANDS
  if (key >= seen) { return HIDDEN; }
  let mask = mask_load(job.at.mask + row.x * p.mask_member + row.y * p.mask_token + key * p.mask_col, 0u, 0u).x;
#if OPERANDS["mask"].dtype == "bool"
  return select(HIDDEN, product * p.scale, mask != 0);
#else
  // Models also hide keys with the lowest float, which counts as a score, so it must stay above HIDDEN.
  let score = product * p.scale + mask;
  let lowest = bitcast<u32>(score) - bitcast<u32>(LOWEST) <= bitcast<u32>(HIDDEN) - bitcast<u32>(LOWEST);
  return select(select(score, LOWEST, lowest), HIDDEN, bitcast<u32>(mask) == 0xff800000u);
#end
#else
  return select(HIDDEN, product * p.scale, key < seen);
#end
}

// Writes one run of the result of row `i`.
fn finish(job: Job, i: u32, run: u32, sums: vec4f, largest: f32, total: f32) {
  if (job.first_row + i >= p.rows || run >= ${VALUE_RUNS}u) { return; }
  let row = row_of(job, i);
  let first = job.at.out + row.x * p.out_member + row.y * p.out_token;
#if SPLIT
  let part = first + job.split * ${4 * VALUE_RUNS + 4}u;
  out_store(part + 4u * run, 1u, 3u, sums);
  if (run == 0u) { out_store(part + ${4 * VALUE_RUNS}u, 1u, 3u, vec4f(largest, total, 0.0, 0.0)); }
#else
  out_store(first + 4u * run * p.out_col, p.out_col, ${VALUE_WIDTH - 1}u - 4u * run, average(sums, total));
#end
}
