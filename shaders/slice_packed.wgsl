// The slices of gemm_matrices.wgsl, for a b that is a packed weight. A thread fetches a unit of one line, and stashes it
// as four runs of float16. In place of an address, `start` is the first depth.
//
// PIECES  1 if a unit lies within one group, else 2
#include "decoder.wgsl"
#let NEAR = min(BK // 32, 2)

struct Fetched {
  unit: Unit,
  numbers: array<Numbers, ${PIECES}>,
}

// Where a unit starts in its slice, as (line, depth). Each eight threads stash on different banks.
fn b_run_of(job: u32) -> vec2u {
  let eight = job % ${BN * BK // 32}u / 8u;
  let line = eight / ${BK // 32 // NEAR}u * ${8 // NEAR}u + job % 8u / ${NEAR}u;
  return vec2u(line, (eight % ${BK // 32 // NEAR}u * ${NEAR}u + job % ${NEAR}u) * 32u);
}

fn b_whole(start: u32, line: u32, k: u32, last_k: u32) -> Fetched {
  let lines = vec4u(min(line, p.n - 1u));
  var fetched: Fetched;
  fetched.unit = unit_fetch(lines.x, (start + k) / 32u);
#for piece in range(PIECES)
  // A row's padding may lie past its last group.
  fetched.numbers[${piece}] = numbers_fetch(lines, group_of(min(start + k + ${16 * piece}u, p.k - 1u)));
#end
  return fetched;
}

// Depths from `end` on hold finite weights, which meet the zeros of a.
fn b_edge(start: u32, line: u32, k: u32, end: u32) -> Fetched {
  return b_whole(start, line, min(k, (end - 1u) & ~31u), 0u);
}

fn b_pairs(quad: Quad, numbers: Numbers) -> vec2u {
  let weights = weights_of(numbers, levels(quad));
  return vec2u(pack2x16float(weights.xy), pack2x16float(weights.zw));
}

fn b_stash(at: vec2u, fetched: Fetched) {
#for run in range(4)
#let low, high = (f"b_pairs({quad_of('fetched.unit', q)}, fetched.numbers[{run * PIECES // 4}])" for q in (2 * run, 2 * run + 1))
  b_slices[at.x / ${SN}u][b_offset(at.x % ${SN}u, at.y) + ${run}u] = vec4u(${low}, ${high});
#end
}
