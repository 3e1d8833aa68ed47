// The register-tiled product. A workgroup computes BM×BN results, BK depths at a time, and each thread TM×TN of them.
//
// While one slice of a and b is multiplied out of workgroup memory, the next is fetched into registers. The last
// slice, which may be ragged, goes first, so that the loop has no edge to mind.
// Odd rows of sums are kept and worked through backwards, so that each product shares an operand with the one before.
// UNROLL  whether the BK depths are written out, or looped over in fours
// STAGES  1, or 2 to alternate between two slices and save a barrier
#include "common.wgsl"
#include "epilogue.wgsl"
// A thread walks its sums like a snake: odd rows take their vec4s, and the elements in each, backwards.
#let snake = lambda row: (range(TN // 4)[::-1], ".wzyx") if row % 2 else (range(TN // 4), "")
#include "job.wgsl"
#let ACROSS = BN // TN
#let DOWN = BM // TM
#let THREADS = ACROSS * DOWN
#let LINES = dict(a=BM // 4, b=BN // 4)
#let BLOCKS = dict(a=BM * BK // 16, b=BN * BK // 16)
// With threads to spare, some fetch a and others b, into the same registers.
#let SHARE = BLOCKS["a"] + BLOCKS["b"] <= THREADS
#let JOBS = [(x, j) for x in "ab" for j in range(-(-BLOCKS[x] // THREADS))]
#let REGISTERS = {(x, j): "next" if SHARE else f"next_{x}{j}" for x, j in JOBS}
#let PLACES = dict(a=DOWN, b=ACROSS)
#let VECTORS = dict(a=TM // 4, b=TN // 4)
#let READS = [(x, i) for x in "ab" for i in range(VECTORS[x])]

// In the place of b there may be a packed weight.
#let PACKED = "codes" in OPERANDS
#let BASES = dict(a="job.at.a", b="job.start" if PACKED else "job.at.b")
// Where columns move one at a time, neighbouring threads take neighbouring ones, so that they fill sectors of the cache.
#let IN_FOURS = PACKED or any(OPERANDS[x].vector for x in ("out", "c", "residual", "" if ALONG_K["b"] else "b") if x in OPERANDS)
#let B_GAP = 1 if IN_FOURS else ACROSS

#for name in "ab"
#if PACKED and name == "b"
#include "block_packed.wgsl"
#else
#include "block.wgsl"
#end

// Four depths of a slice. Each vec4 holds four neighbouring lines at one depth. WebGPU clamps every index that is not a
// constant, which would take a sixth of the time, so the thread's place has an axis to itself and is clamped once.
struct ${name}_Four {
  depths: array<array<array<vec4f, ${PLACES[name]}>, ${VECTORS[name]}>, 4>,
#if ALONG_K[name]
  // This spreads threads that differ only in depth over the memory banks.
  padding: array<vec4f, ${max(32 // BK, 1)}>,
#end
}
var<workgroup> ${name}_slices: array<array<${name}_Four, ${BK // 4}>, ${STAGES}>;

// Which block, as (line, depth) in fours. Neighbouring threads take neighbours in memory.
fn ${name}_block_of(job: u32) -> vec2u {
#if ALONG_K[name]
  return vec2u((job / ${BK // 4}u) % ${LINES[name]}u, job % ${BK // 4}u);
#else
  return vec2u(job % ${LINES[name]}u, (job / ${LINES[name]}u) % ${BK // 4}u);
#end
}

fn ${name}_stash(stage: u32, block: vec2u, values: mat4x4f) {
#for j in range(4)
  ${name}_slices[stage][block.y].depths[${j}][block.x / ${PLACES[name]}u][block.x % ${PLACES[name]}u] = values[${j}];
#end
}
#end

// The first line of a block in its tile.
fn a_line_of(four: u32) -> u32 {
  return four * 4u;
}

fn b_line_of(four: u32) -> u32 {
  return four / ${B_GAP}u * ${4 * B_GAP}u + four % ${B_GAP}u;
}

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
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

#if DOWN >= 4
  // Each 32 threads cover 4×8 places, in an order that lets close threads share their reads of the slices.
  let a_mine = (thread & 1u) | ((thread >> 3u) & 2u) | (((thread >> 5u) / ${ACROSS // 8}u) << 2u);
  let b_mine = ((thread >> 1u) & 7u) | (((thread >> 5u) % ${ACROSS // 8}u) << 3u);
#else
  let a_mine = thread % ${DOWN}u;
  let b_mine = thread / ${DOWN}u;
#end

#for registers in sorted(set(REGISTERS.values()))
  var ${registers}: array<vec4u, 4>;
#end
#for x, j in JOBS
  let ${x}${j}_job = thread + ${j * THREADS}u - ${BLOCKS["a"] if SHARE and x == "b" else 0}u;
  let ${x}${j}_busy = ${"true" if (j + 1) * THREADS <= BLOCKS[x] else f"{x}{j}_job < {BLOCKS[x]}u"};
  let ${x}${j} = ${x}_block_of(${x}${j}_job);
  let ${x}${j}_line = ${x}_first + ${x}_line_of(${x}${j}.x);
  if (${x}${j}_busy) {
    ${REGISTERS[x, j]} = ${x}_fetch_edge(${BASES[x]}, ${x}${j}_line, ragged + ${x}${j}.y * 4u, job.depth);
  }
#end
#for x, j in JOBS
  if (${x}${j}_busy) { ${x}_stash(0u, ${x}${j}, ${x}_decode_edge(${REGISTERS[x, j]}, ragged + ${x}${j}.y * 4u, job.depth)); }
#end
  workgroupBarrier();

#for i in range(TM)
#for j in range(TN // 4)
  var sum${i}_${j} = vec4f(0.0);
#end
#end
#if UNROLL
  // The values of each depth are read one depth ahead of their use, across the barrier too.
#for x, i in READS
  var ${x}_0_${i} = ${x}_slices[0][0].depths[0][${i}][${x}_mine];
#end
#end

  for (var k = 0u; k <= ragged; k += ${BK}u) {
    let stage = (k / ${BK}u) % ${STAGES}u;
    let other = stage ^ ${STAGES - 1}u;
    if (k < ragged) {
#for x, j in JOBS
      if (${x}${j}_busy) { ${REGISTERS[x, j]} = ${x}_fetch_whole(${BASES[x]}, ${x}${j}_line, k + ${x}${j}.y * 4u, 0u); }
#end
    }

#if not UNROLL
    for (var four = 0u; four < ${BK // 4}u; four++) {
#end
#for d in range(BK if UNROLL else 4)
#if not UNROLL
#for x, i in READS
    let ${x}_${d}_${i} = ${x}_slices[stage][four].depths[${d}][${i}][${x}_mine];
#end
#elif d + 1 < BK
#for x, i in READS
    let ${x}_${d + 1}_${i} = ${x}_slices[stage][${(d + 1) // 4}].depths[${(d + 1) % 4}][${i}][${x}_mine];
#end
#else
#include "gemm_tiled_turn.wgsl"
#for x, i in READS
    ${x}_0_${i} = ${x}_slices[other][0].depths[0][${i}][${x}_mine];
#end
#end
#for i in range(TM)
#let columns, order = snake(i)
#let left = f"vec4f(a_{d}_{i // 4}[{i % 4}])"
#for j in columns
    sum${i}_${j} = fma(${left}, b_${d}_${j}${order}, sum${i}_${j});
#end
#end
#end
#if not UNROLL
    }
#include "gemm_tiled_turn.wgsl"
#end
  }

  let first_row = a_first + a_mine * 4u;
  let first_col = b_first + b_line_of(b_mine);
#for i in range(TM)
#let row, order = i // 4 * DOWN * 4 + i % 4, snake(i)[1]
#for j in range(TN // 4)
  finish_apart(job.at, first_row + ${row}u, first_col + ${j * ACROSS * 4}u, ${B_GAP}u, sum${i}_${j}${order});
#end
#end
}
