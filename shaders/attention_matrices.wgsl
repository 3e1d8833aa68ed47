// Attention for many rows of float16, on subgroup matrices of 16×16. Tiles of 32 keys and values pass through workgroup
// memory. A subgroup has 32 rows, and between the two products each of its threads turns one row's scores into weights.
//
// A matrix does not tell which thread holds what, so shrinking the sums takes a trip through workgroup memory. To make
// that rare, a row's `largest` lags behind its largest score until a weight would pass e^LAG.
#include "attention.wgsl"
#let KEYS, LAG, PITCH = 32, 5.0, 9
#let EIGHTS = dict(k=WIDTH // 8, v=VALUE_WIDTH // 8)
#let SHARE = [(name, i) for name in "kv" for i in range(0, KEYS * EIGHTS[name], THREADS)]
#let DEPTHS, COLS, HALVES = range(WIDTH // 16), range(VALUE_WIDTH // 16), range(2)

// For each subgroup, a line of eight runs for each row: its scores, or its weights and then 16 of its sums. They are
// arrays of their own for the reason that gemm_matrices.wgsl gives. A run of padding spreads the lines over the banks.
var<workgroup> lines: array<array<vec4u, ${33 * PITCH}>, ${THREADS // 32}>;
// The end of the last tile in which some row had to shrink its sums.
var<workgroup> shrunk_at: u32;

#for name, eights in EIGHTS.items()
var<workgroup> ${name}_tile: array<vec4u, ${(KEYS + 1) * (eights + 1)}>;

// Run `i` of a tile. Keys past the end may hold anything, so the last one stands in. Spare threads repeat others' work.
fn ${name}_share(job: Job, first: u32, end: u32, i: u32) -> vec4u {
  let key = min(first + i / ${eights}u % ${KEYS}u, end - 1u);
  return ${name}_fetch(job.at.${name} + key * p.${name}_token + i % ${eights}u * 8u, 1u, 7u);
}

fn ${name}_matrix(key: u32, col: u32) -> subgroup_matrix_right<f16, 16, 16> {
#let order = "col_major" if name == "k" else "row_major"
  return subgroupMatrixLoad<subgroup_matrix_right<f16, 16, 16>, ${order}>(&${name}_tile, key * ${eights + 1}u + col / 8u, ${eights + 1}u);
}
#end

fn halves_at(share: u32, half: u32, run: u32) -> subgroup_matrix_left<f16, 16, 16> {
  return subgroupMatrixLoad<subgroup_matrix_left<f16, 16, 16>, row_major>(&lines[share], half * ${16 * PITCH}u + run, ${PITCH}u);
}

fn sums_at(share: u32, half: u32, run: u32) -> subgroup_matrix_result<f32, 16, 16> {
  return subgroupMatrixLoad<subgroup_matrix_result<f32, 16, 16>, row_major>(&lines[share], half * ${16 * PITCH}u + run, ${PITCH}u);
}

fn put_sums(share: u32, half: u32, run: u32, sums: subgroup_matrix_result<f32, 16, 16>) {
  subgroupMatrixStore<row_major>(&lines[share], half * ${16 * PITCH}u + run, sums, ${PITCH}u);
}

@compute @workgroup_size(${THREADS})
fn main(
  @builtin(workgroup_id) id: vec3u,
  @builtin(local_invocation_index) thread: u32,
  @builtin(subgroup_id) subgroup: u32,
  @builtin(subgroup_invocation_id) member: u32,
) {
  let group = group_index(id);
  if (group >= p.groups) { return; }
  let job = job_of(group);
  let row = row_of(job, 32u * subgroup + member);
  let seen = keys_seen(job, row);
  let end = keys_seen(job, row_of(job, ${ROWS - 1}u));
  let seen_by_all = ${"0u" if "mask" in OPERANDS else "keys_seen(job, row_of(job, 0u))"};
  let mine = (member & 31u) * ${PITCH}u;
#for name, i in SHARE
  var next_${name}${i} = ${name}_share(job, job.split * ${KEYS}u, max(end, 1u), ${i}u + thread);
#end

#for four in range(0, len(DEPTHS), 4)
#for run in range(2 * len(DEPTHS[four : four + 4]))
  lines[subgroup][mine + ${run}u] = q_fetch(job.at.q + row.x * p.q_member + row.y * p.q_token + ${16 * four + 8 * run}u, 1u, 7u);
#end
  workgroupBarrier();
#for d, h in [(d, h) for d in DEPTHS[four : four + 4] for h in HALVES]
  let query${h}_${d} = halves_at(subgroup, ${h}u, ${2 * (d - four)}u);
#end
  workgroupBarrier();
#end

  var largest = LOWEST;
  var total = 0.0;
#for c, h in [(c, h) for c in COLS for h in HALVES]
  var sums${h}_${c} = subgroup_matrix_result<f32, 16, 16>();
#end
  for (var first = job.split * ${KEYS}u; first < end; first += p.splits * ${KEYS}u) {
#for name, i in SHARE
#let eights = EIGHTS[name]
    ${name}_tile[(${i}u + thread) / ${eights}u % ${KEYS}u * ${eights + 1}u + (${i}u + thread) % ${eights}u] = next_${name}${i};
    next_${name}${i} = ${name}_share(job, first + p.splits * ${KEYS}u, end, ${i}u + thread);
#end
    workgroupBarrier();
#for j in HALVES
#for h in HALVES
    var products${h}_${j} = subgroup_matrix_result<f32, 16, 16>();
#end
#for d in DEPTHS
    let keys${j}_${d} = k_matrix(${16 * j}u, ${16 * d}u);
#for h in HALVES
    products${h}_${j} = subgroupMatrixMultiplyAccumulate(query${h}_${d}, keys${j}_${d}, products${h}_${j});
#end
#end
#for h in HALVES
    put_sums(subgroup, ${h}u, ${4 * j}u, products${h}_${j});
#end
#end
    workgroupBarrier();

#for run in range(8)
    var scores${run} = bitcast<vec4f>(lines[subgroup][mine + ${run}u]);
#end
    if (first + ${KEYS}u > seen_by_all) {
#for run, i in [(run, i) for run in range(8) for i in range(4)]
      scores${run}[${i}] = score_of(job, row, seen, first + ${4 * run + i}u, scores${run}[${i}]);
#end
    } else {
#for run in range(8)
      scores${run} *= p.scale;
#end
    }
    let tops = max(max(max(scores0, scores1), max(scores2, scores3)), max(max(scores4, scores5), max(scores6, scores7)));
    let top = max(max(tops.x, tops.y), max(tops.z, tops.w));
    var shrink = 1.0;
    if (top > largest + ${LAG}) {
      if (total != 0.0) { shrunk_at = first + ${KEYS}u; }
      shrink = weight_of(largest, top);
      largest = top;
    }
    var added = vec4f(0.0);
#for run in range(4)
    let low${run} = exp(scores${2 * run} - largest);
    let high${run} = exp(scores${2 * run + 1} - largest);
    added += low${run} + high${run};
    lines[subgroup][mine + ${run}u] = vec4u(${", ".join(f"pack2x16float({side}{run}.{pair})" for side in ("low", "high") for pair in ("xy", "zw"))});
#end
    total = total * shrink + ((added.x + added.y) + (added.z + added.w));

    if (workgroupUniformLoad(&shrunk_at) == first + ${KEYS}u) {
#for c in COLS
#for h in HALVES
      put_sums(subgroup, ${h}u, 4u, sums${h}_${c});
#end
      workgroupBarrier();
#for run in range(4, 8)
      lines[subgroup][mine + ${run}u] = bitcast<vec4u>(bitcast<vec4f>(lines[subgroup][mine + ${run}u]) * shrink);
#end
      workgroupBarrier();
#for h in HALVES
      sums${h}_${c} = sums_at(subgroup, ${h}u, 4u);
#end
      workgroupBarrier();
#end
    }

#for j in HALVES
#for h in HALVES
    let weights${h}_${j} = halves_at(subgroup, ${h}u, ${2 * j}u);
#end
#for c in COLS
    let values${j}_${c} = v_matrix(${16 * j}u, ${16 * c}u);
#for h in HALVES
    sums${h}_${c} = subgroupMatrixMultiplyAccumulate(weights${h}_${j}, values${j}_${c}, sums${h}_${c});
#end
#end
#end
    workgroupBarrier();
  }

#for c in COLS
#for h in HALVES
  put_sums(subgroup, ${h}u, 0u, sums${h}_${c});
#end
  workgroupBarrier();
  for (var run = 0u; run < 4u; run++) {
    finish(job, 32u * subgroup + member, ${4 * c}u + run, bitcast<vec4f>(lines[subgroup][mine + run]), largest, total);
  }
  workgroupBarrier();
#end
}
