// The product of float16 operands on subgroup matrices of 16×16, with float32 sums. Subgroups have 32 threads.
//
// A workgroup computes BM×BN results, BK depths at a time, and each subgroup SM×SN of them. Slices of a and b pass
// through workgroup memory as runs of eight halves, in the layout that they have in storage, so any strides and edges
// are dealt with on the way in. The last slice, which may be ragged, goes first.
#include "common.wgsl"
#include "epilogue.wgsl"
#include "job.wgsl"
#let THREADS = 32 * (BM // SM) * (BN // SN)
#let LINES = dict(a=BM, b=BN)
#let SHARE = dict(a=SM, b=SN)
// In the place of b there may be a packed weight. Each row of a may then have a factor, in "x_scales".
#let PACKED = "codes" in OPERANDS
#let BASES = dict(a="job.at.a", b="job.start" if PACKED else "job.at.b")
#let FETCHED = dict(a=8, b=32 if PACKED else 8)
#let JOBS = [(x, j) for x in "ab" for j in range(-(-LINES[x] * BK // FETCHED[x] // THREADS))]

#for name in "ab"
#let lines = "p.m" if name == "a" else "p.n"
#let line_step = "p.a_row" if name == "a" else "p.b_col"
#let k_step = "p.a_col" if name == "a" else "p.b_row"
#let along = ALONG_K[name]
#let kind = "left" if name == "a" else "right"

#let runs = (BK if along else LINES[name]) // 8
// One run of padding puts the rows of a matrix on different memory banks.
#let pitch = (BK if along else SHARE[name]) // 8 + 1

// The lines of each subgroup are an array of their own, so that offsets into it are constants. Chromium guards any other
// offset by making the stride a variable too, and the GPU then loads a matrix one element at a time.
// At the end, each subgroup hands its sums to its threads through 64 runs of a's.
#let length = max(pitch * (SHARE[name] if along else BK), 64 * BN // SN if name == "a" else 0)
var<workgroup> ${name}_slices: array<array<vec4u, ${length}>, ${LINES[name] // SHARE[name]}>;

fn ${name}_offset(line: u32, k: u32) -> u32 {
  return ${f"line * {pitch}u + k / 8u" if along else f"k * {pitch}u + line / 8u"};
}

#if PACKED and name == "b"
#include "slice_packed.wgsl"
#else
// Where a run starts in its slice, as (line, depth). Threads to spare repeat the work of others.
fn ${name}_run_of(job: u32) -> vec2u {
  let run = job % ${LINES[name] * BK // 8}u;
  return vec2u(run / ${runs}u, (run % ${runs}u) * 8u)${"" if along else ".yx"};
}

fn ${name}_stash(at: vec2u, run: vec4u) {
  ${name}_slices[at.x / ${SHARE[name]}u][${name}_offset(at.x % ${SHARE[name]}u, at.y)] = run;
}

// A run of eight, two to a word. Only elements 0 to `last` exist.
fn ${name}_eight(i: u32, step: u32, last: u32) -> vec4u {
  let low = ${name}_fetch(i, step, last);
#if OPERANDS[name].wide
  return low;
#else
  let skip = select(0u, 4u, last > 3u);
  let high = ${name}_fetch(i + skip * step, step, last - skip);
#if OPERANDS[name].vector
  return vec4u(low.xy, high.xy);
#else
  return vec4u(low.xz, high.xz) | (vec4u(low.yw, high.yw) << vec4u(16u));
#end
#end
}

// Lines past the operand's edge hold copies, which only reach results that are never stored.
fn ${name}_whole(base: u32, line: u32, k: u32, last_k: u32) -> vec4u {
  let start = min(line, (${lines} - 1u)${"" if along else " & ~7u"});
  let at = base + start * ${line_step} + k * ${k_step};
  return ${name}_eight(at, ${f"{k_step}, last_k" if along else f"{line_step}, {lines} - 1u - start"});
}

// Depths from `end` on would reach every result, so they become zeros.
fn ${name}_edge(base: u32, line: u32, k: u32, end: u32) -> vec4u {
  let start = min(k, (end - 1u)${" & ~7u" if along else ""});
  let low = vec4u(k)${" + vec4u(0u, 2u, 4u, 6u)" if along else ""};
  let high = low${" + 1u" if along else ""};
  let mask = select(vec4u(0u), vec4u(0xffffu), low < vec4u(end)) | select(vec4u(0u), vec4u(0xffff0000u), high < vec4u(end));
  return ${name}_whole(base, line, start, end - 1u - start) & mask;
}
#end

fn ${name}_matrix(share: u32, line: u32, k: u32) -> subgroup_matrix_${kind}<f16, 16, 16> {
#let order = "row_major" if along == (name == "a") else "col_major"
  return subgroupMatrixLoad<subgroup_matrix_${kind}<f16, 16, 16>, ${order}>(&${name}_slices[share], ${name}_offset(line, k), ${pitch}u);
}
#end

@compute @workgroup_size(${THREADS})
fn main(
  @builtin(workgroup_id) id: vec3u,
  @builtin(local_invocation_index) thread: u32,
  @builtin(subgroup_id) subgroup: u32,
  @builtin(subgroup_invocation_id) member: u32,
) {
  let group = group_index(id);
  if (group >= p.groups) { return; }
#if PACKED and TABLE
  prepare_decoder(thread);
  workgroupBarrier();
#end
  let job = job_of(group);
  let a_first = job.down * ${BM}u;
  let b_first = job.across * ${BN}u;
  let ragged = (job.depth - 1u) & ~${BK - 1}u;

  let a_share = subgroup / ${BN // SN}u;
  let b_share = subgroup % ${BN // SN}u;

#for x, j in JOBS
  let ${x}${j} = ${x}_run_of(thread + ${j * THREADS}u);
  var next_${x}${j} = ${x}_edge(${BASES[x]}, ${x}_first + ${x}${j}.x, ragged + ${x}${j}.y, job.depth);
#end
#for i in range(SM // 16)
#for j in range(SN // 16)
  var sum${i}_${j} = subgroup_matrix_result<f32, 16, 16>();
#end
#end

#for x, j in JOBS
  ${x}_stash(${x}${j}, next_${x}${j});
#end
  workgroupBarrier();

  for (var k = 0u; k <= ragged; k += ${BK}u) {
    if (k < ragged) {
#for x, j in JOBS
      next_${x}${j} = ${x}_whole(${BASES[x]}, ${x}_first + ${x}${j}.x, k + ${x}${j}.y, 7u);
#end
    }
#for d in range(0, BK, 16)
#for j in range(SN // 16)
    let right${d}_${j} = b_matrix(b_share, ${16 * j}u, ${d}u);
#end
#for i in range(SM // 16)
    let left${d}_${i} = a_matrix(a_share, ${16 * i}u, ${d}u);
#for j in range(SN // 16)
    sum${i}_${j} = subgroupMatrixMultiplyAccumulate(left${d}_${i}, right${d}_${j}, sum${i}_${j});
#end
#end
#end
    workgroupBarrier();
#for x, j in JOBS
    ${x}_stash(${x}${j}, next_${x}${j});
#end
    workgroupBarrier();
  }

  let row = a_first + a_share * ${SM}u;
  let col = b_first + b_share * ${SN}u;
#for i in range(SM // 16)
#for j in range(SN // 16)
  subgroupMatrixStore<row_major>(&a_slices[a_share], b_share * 64u, sum${i}_${j}, 4u);
  workgroupBarrier();
  for (var run = member; run < 64u; run += 32u) {
    var sum = bitcast<vec4f>(a_slices[a_share][b_share * 64u + run]);
#if "x_scales" in OPERANDS
    sum *= bitcast<f32>(x_scales_bits(p.x_scales_offset + min(row + ${16 * i}u + run / 4u, p.m - 1u) * p.x_scales_row));
#end
    finish(job.at, row + ${16 * i}u + run / 4u, col + ${16 * j}u + (run % 4u) * 4u, sum);
  }
  workgroupBarrier();
#end
#end
}
