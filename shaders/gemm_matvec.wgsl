// The product of a few rows with a large matrix, which is read once, where it lies, in either layout.
//
// ROWS       rows of a that a thread multiplies with each 4×4 block of b
// LANES      threads that share the depths of the same columns
// GROUPS     such sets of lanes in a workgroup
// WIDTH      groups of four columns that a thread has
// UNROLL     runs of each column that a thread has in flight. A run is four depths, or eight where b is wide
// RAGGED     whether a block may reach past the end of k
// SUBGROUPS  whether sums meet in subgroups first. GROUPS is then 1, so it does not matter which threads form one
#include "common.wgsl"
#include "epilogue.wgsl"
#let B_GAP = 1
#include "job.wgsl"
#let name = "b"
#include "block.wgsl"
#let THREADS = LANES * GROUPS
#let RUN = 8 if OPERANDS["b"].wide else 4
#let KIND = "edge" if RAGGED else "whole"
#let SUMS = ROWS * WIDTH
// Sums that meet at a time: at most 16 KiB of them, and one finishing lane for each.
#let BATCH = SUMS if SUBGROUPS else min(SUMS, 8, 1024 // THREADS)

// A subgroup has at least four threads.
var<workgroup> partial: array<vec4f, ${BATCH * THREADS // (4 if SUBGROUPS else 1)}>;

// The depths of one run of a row, in fours.
fn a_run(job: Job, row: u32, k: u32) -> array<vec4f, ${RUN // 4}> {
  let first = job.at.a + min(row, p.m - 1u) * p.a_row;
  var run: array<vec4f, ${RUN // 4}>;
#for h in range(RUN // 4)
#if h and OPERANDS["a"].wide
  let bits1 = bits0.zwzw;
#else
  let start${h} = ${f"min(k + {4 * h}u, (job.depth - 1u) & ~3u)" if RAGGED else f"k + {4 * h}u"};
  let bits${h} = a_fetch(first + start${h} * p.a_col, p.a_col, ${f"job.depth - 1u - start{h}" if RAGGED else "3u"});
#end
  run[${h}] = a_decode(bits${h});
#if RAGGED
  run[${h}] = select(vec4f(0.0), run[${h}], k + ${4 * h}u + vec4u(0u, 1u, 2u, 3u) < vec4u(job.depth));
#end
#end
  return run;
}

@compute @workgroup_size(${THREADS})
fn main(
  @builtin(workgroup_id) id: vec3u,
  @builtin(local_invocation_index) thread: u32,
#if SUBGROUPS
  @builtin(subgroup_id) subgroup: u32,
  @builtin(num_subgroups) subgroups: u32,
  @builtin(subgroup_invocation_id) member: u32,
#end
) {
  let group = group_index(id);
  if (group >= p.groups) { return; }
  let job = job_of(group);

  // Neighbouring threads read neighbours in memory.
#if ALONG_K["b"]
#let LANE_STEP = 1
  let lane = thread % ${LANES}u;
  let columns = thread / ${LANES}u;
#else
#let LANE_STEP = GROUPS
  let lane = thread / ${GROUPS}u;
  let columns = thread % ${GROUPS}u;
#end
  let row = job.down * ${ROWS}u;
  let col = (job.across * ${GROUPS * WIDTH}u + columns) * 4u;

#for i in range(SUMS)
  var sum${i} = vec4f(0.0);
#end
  for (var k = lane * ${RUN}u; k < job.depth; k += ${UNROLL * LANES * RUN}u) {
#for u in range(UNROLL)
#for w in range(WIDTH)
    let bits${u}_${w} = b_fetch_${KIND}(job.at.b, col + ${w * GROUPS * 4}u, k + ${u * LANES * RUN}u, job.depth);
#end
#end
#for u in range(UNROLL)
#for w in range(WIDTH)
#for h in range(RUN // 4)
#let bits = "array(" + ", ".join(f"bits{u}_{w}[{j}].zwzw" for j in range(4)) + ")" if h else f"bits{u}_{w}"
    let block${u}_${w}_${h} = b_decode_${KIND}(${bits}, k + ${u * LANES * RUN + 4 * h}u, job.depth);
#end
#end
#for i in range(ROWS)
    let run${u}_${i} = a_run(job, row + ${i}u, k + ${u * LANES * RUN}u);
#for d in range(RUN)
#for w in range(WIDTH)
    sum${i * WIDTH + w} = fma(vec4f(run${u}_${i}[${d // 4}][${d % 4}]), block${u}_${w}_${d // 4}[${d % 4}], sum${i * WIDTH + w});
#end
#end
#end
#end
  }

#if SUBGROUPS
#for i in range(SUMS)
  let shared${i} = subgroupAdd(sum${i});
  if (member == 0u) { partial[subgroup * ${SUMS}u + ${i}u] = shared${i}; }
#end
  workgroupBarrier();
  if (lane < ${SUMS}u) {
    var total = partial[lane];
    for (var other = 1u; other < subgroups; other++) { total += partial[other * ${SUMS}u + lane]; }
    finish(job.at, row + lane / ${WIDTH}u, col + (lane % ${WIDTH}u) * 4u, total);
  }
#else
  // Eight lanes gather the others' sums, and then lane i adds up those eight for sum i.
#for first in range(0, SUMS, BATCH)
#if first
  workgroupBarrier();
#end
#for i in range(BATCH)
  partial[${i * THREADS}u + thread] = sum${first + i};
#end
  workgroupBarrier();
#if LANES > 8
  if (lane < 8u) {
    for (var slot = thread; slot < ${BATCH * THREADS}u; slot += ${THREADS}u) {
      var total = partial[slot];
#for other in range(8, LANES, 8)
      total += partial[slot + ${other * LANE_STEP}u];
#end
      partial[slot] = total;
    }
  }
  workgroupBarrier();
#end
  if (lane < ${BATCH}u) {
    let slot = lane * ${THREADS}u + thread - lane * ${LANE_STEP}u;
    var total = partial[slot];
#for other in range(1, 8)
    total += partial[slot + ${other * LANE_STEP}u];
#end
    let which = ${first}u + lane;
    finish(job.at, row + which / ${WIDTH}u, col + (which % ${WIDTH}u) * ${GROUPS * 4}u, total);
  }
#end
#end
}
