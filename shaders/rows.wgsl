// softmax, layer_norm and rms_norm. LANES threads share a row, and pass over it in runs of four.
//
// OP      which of the three
// LANES   a power of two that divides THREADS
// APART   how many threads apart they are. Above 1, neighbouring threads take rows that lie side by side in memory
// RUNS    the runs that a thread has in registers at a time
// HELD    whether those are all its runs, so that the row is read only once. Otherwise each pass reads it, in chunks
// PASSES  those to make, up to "write". A long row is cut into stretches, which count as rows here, and takes a dispatch
//         for each pass. That leaves a vec4 for each stretch in "out", and later passes get them all as "found_<pass>"
//
// A compiler may assume that no float is infinite or NaN, so those are recognised by their bits.
#include "common.wgsl"
// The four elements of a run are neighbours where any operand moves as a vector. Otherwise the threads' elements are.
#let moving = [name for name in ("x", "weight", "bias", "out" * ("write" in PASSES)) if name in OPERANDS]
#let GAP, START = (1, 4) if any(OPERANDS[name].vector for name in moving) else (LANES, 1)
// A softmax that would read its row for the sum finds that along with the range: a larger value scales the sum down.
#let ONLINE = OP == "softmax" and not HELD and "sum" in PASSES and "found_range" not in OPERANDS
#let FAN = min(LANES, 8)

const SIGN = 0x80000000u;
const INFINITY = 0x7f800000u;

// Integers in the order of the floats, with NaNs beyond both infinities. The rank of -x is the complement of x's.
fn rank_of(x: vec4f) -> vec4u {
  let bits = bitcast<vec4u>(x);
  return select(bits | vec4u(SIGN), ~bits, bits >= vec4u(SIGN));
}

fn from_rank(rank: u32) -> f32 {
  return bitcast<f32>(select(~rank, rank ^ SIGN, rank >= SIGN));
}

fn largest(v: vec4u) -> u32 {
  return max(max(v.x, v.y), max(v.z, v.w));
}

// Each of these combines one value from every lane of a row, and gives all of them the result.
#for name, kind, combined in (("row_max", "vec2u", "max(mine, other)"), ("row_sum", "f32", "mine + other"))
#if LANES > 1
var<workgroup> ${name}_parts: array<${kind}, ${THREADS}>;
#end

fn ${name}(thread: u32, value: ${kind}) -> ${kind} {
  var mine = value;
#if LANES > 1
  let lane = (thread / ${APART}u) % ${LANES}u;
  ${name}_parts[thread] = mine;
  workgroupBarrier();
#if LANES > FAN
  if (lane < ${FAN}u) {
#for i in range(FAN, LANES, FAN)
    { let other = ${name}_parts[thread + ${i * APART}u]; mine = ${combined}; }
#end
    ${name}_parts[thread] = mine;
  }
  workgroupBarrier();
#end
  let first = thread - lane * ${APART}u;
  mine = ${name}_parts[first];
#for i in range(1, FAN)
  { let other = ${name}_parts[first + ${i * APART}u]; mine = ${combined}; }
#end
  workgroupBarrier();
#end
  return mine;
}
#end

// What the passes so far have found out about the row.
struct Row {
  scale: f32,
  centre: f32,
  factor: f32,
  invalid: bool,
}

// An element's result, before the factor that its whole row shares.
fn term(x: vec4f, row: Row) -> vec4f {
#if OP == "softmax"
  // Half the difference cannot overflow. Below -52, the exponential of the whole is 0 in float32.
  let halved = 0.5 * x - 0.5 * row.centre;
  let vanishes = (bitcast<vec4u>(x) == vec4u(SIGN | INFINITY)) | (halved < vec4f(-52.0));
  return select(exp(2.0 * clamp(halved, vec4f(-52.0), vec4f(0.0))), vec4f(0.0), vanishes);
#else
  return x * row.scale - row.centre;
#end
}

#if OP == "softmax"
// Centres the row on the finite value nearest to this rank. Gives the factor for terms of the lower centre before.
fn recentre(row: ptr<function, Row>, rank: u32) -> vec4f {
  let before = vec4f((*row).centre);
  (*row).centre = from_rank(clamp(rank, ~(SIGN | INFINITY) + 1u, (SIGN | INFINITY) - 1u));
  return term(before, *row);
}
#end

fn finish(at: Place, col: u32, last: u32, terms: vec4f, row: Row) {
  var y = terms * row.factor;
#for name, sign in (("weight", "*"), ("bias", "+"))
#if name in OPERANDS
  y ${sign}= ${name}_load(at.${name} + col * p.${name}_col, ${GAP}u * p.${name}_col, last);
#end
#end
  out_store(at.out + col * p.out_col, ${GAP}u * p.out_col, last, select(y, bitcast<vec4f>(vec4u(p.nan)), row.invalid));
}

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  // Threads past the last row must still reach every barrier, so they get a row of no length.
  let index = group_index(id) * ${THREADS // LANES}u + ${f"thread % {APART}u" if APART > 1 else f"thread / {LANES}u"};
  let cols = select(0u, p.cols, index < p.rows);
  let at = locate(min(index, p.rows - 1u));
  var row = Row(1.0, 0.0, 1.0, false);
  var ranks = vec2u(0u);  // Of the largest x, and of the largest -x.
  var sums: vec4f;
  let first = ((thread / ${APART}u) % ${LANES}u) * ${START}u;

#if HELD
  let chunk = first;
#include "rows_chunk.wgsl"
#end

#for stage in PASSES
#if f"found_{stage}" in OPERANDS
  for (var stretch = thread; stretch < p.stretches; stretch += ${LANES}u) {
    let found = found_${stage}_fetch(at.found_${stage} + 4u * stretch, 1u, 3u);
    ${"ranks = max(ranks, found.xy)" if stage == "range" else "sums.x += bitcast<f32>(found.x)"};
  }
#elif not (ONLINE and stage == "sum")
#if HELD
  {
#else
  for (var chunk = first; chunk < cols; chunk += ${4 * LANES * RUNS}u) {
#include "rows_chunk.wgsl"
#end
#if stage == "range"
#for i in range(RUNS)
    ranks = max(ranks, vec2u(largest(rank_of(x${i})), largest(~rank_of(x${i}))));
#end
#if ONLINE
    sums *= recentre(&row, ranks.x);
#end
#end
#for i in range(RUNS if ONLINE or stage != "range" else 0)
    if (chunk + ${4 * LANES * i}u < cols) {
#if stage == "write"
      finish(at, col${i}, last${i}, ${f"x{i}" if HELD and OP == "softmax" else f"term(x{i}, row)"}, row);
#else
      let terms = select(vec4f(0.0), term(x${i}, row), vec4u(0u, 1u, 2u, 3u) <= vec4u(last${i}));
      sums += ${"terms * terms" if stage == "squares" else "terms"};
#if HELD and OP == "softmax"
      x${i} = terms;
#end
#end
    }
#end
  }
#end

#if stage == "range"
  ranks = row_max(thread, ranks);
#if OP == "softmax"
  row.invalid = ranks.x >= (SIGN | INFINITY) || ranks.y > (SIGN | INFINITY);
  sums *= recentre(&row, ranks.x);
#else
  let peak = max(max(ranks.x, ranks.y) ^ SIGN, bitcast<u32>(p.root_eps) & ~SIGN);
  row.invalid = peak >= INFINITY;
  row.scale = bitcast<f32>((254u - clamp(peak >> 23u, 1u, 253u)) << 23u);
#end
#elif stage != "write"
  let ${stage} = row_sum(thread, (sums.x + sums.y) + (sums.z + sums.w));
  sums = vec4f(0.0);
#if OP == "softmax"
  row.factor = 1.0 / max(sum, 1.0);
#elif stage == "sum"
  row.centre = min(max(sum / p.length, from_rank(~ranks.y) * row.scale), from_rank(ranks.x) * row.scale);
#else
  // The max keeps a compiler from squaring the scale by itself, which could overflow.
  let root_eps = max(p.root_eps * row.scale, 0x1p-63f);
  row.factor = inverseSqrt(squares / p.length + root_eps * root_eps);
#end
#end
#end
#if PASSES[-1] != "write"
  let result = ${"vec4u(ranks, 0u, 0u)" if PASSES[-1] == "range" else f"vec4u(bitcast<u32>({PASSES[-1]}))"};
  if (thread == 0u && index < p.rows) { out_data[at.out >> 2u] = result; }
#end
}
