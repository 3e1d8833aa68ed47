// Few rows times a packed weight. A workgroup does ROWS rows of x, and four columns for each team, whose LANES threads
// share out the units of 32 depths. x passes through workgroup memory, a unit for each lane at a time.
// With "x_scales" it holds int8 codes. Each turn fetches what the next will multiply.
//
// NEAR    the lanes of a team that are neighbouring threads. Few share their reads of x, and many read the weight in order
// PIECES  1 if a unit lies within one group, else 2
// RAGGED  whether the last unit reaches past the end of x
#include "common.wgsl"
#include "epilogue.wgsl"
#include "decoder.wgsl"
#let INTEGERS = "x_scales" in OPERANDS
#let TEAMS = THREADS // LANES
// A part is a vec4 of x. These are the parts of a unit, those that one fetch gives, and a row's fetches in a turn.
#let PARTS = 2 if INTEGERS else 8
#let RUN = 2 if OPERANDS["x"].wide else 1
#let ALONG = LANES * PARTS // RUN
#let FETCHES = range(0, ROWS * ALONG, THREADS)
// The gap keeps the threads that stage one unit off each other's banks.
#let PITCH = LANES + 1

// For each row, part-major, so that neighbouring lanes read neighbours. The lanes' sums meet here at the end.
var<workgroup> staged: array<vec4u, ${ROWS * max(PARTS * PITCH, THREADS)}>;

fn fetch_part(base: u32, row: u32, part: u32) -> vec4u {
  let first = base + min(row, p.m - 1u) * p.x_row;
#if INTEGERS
  return x_fetch(first + min(part, p.units * 2u - 1u) * 4u, 1u, 3u);
#elif OPERANDS["x"].vector
  return x_fetch(first + min(part * 4u, p.k - ${4 * RUN}u), 1u, 3u);
#else
  let k = min(part * 4u, (p.k - 1u) & ~3u);
  return x_fetch(first + k * p.x_col, p.x_col, p.k - 1u - k);
#end
}

fn masked(bits: vec4u, part: u32) -> vec4u {
#if INTEGERS or not RAGGED
  return bits;
#elif OPERANDS["x"].vector
  return select(vec4u(0u), bits, part * 4u < p.k);
#else
  return select(vec4u(0u), bits, part * 4u + vec4u(0u, 1u, 2u, 3u) < vec4u(p.k));
#end
}

fn decode_part(bits: vec4u) -> vec4u {
  return ${"bits" if INTEGERS else "bitcast<vec4u>(x_decode(bits))"};
}

#if INTEGERS
#include "dot_bytes.wgsl"
#end

// One unit of four columns.
struct Turn {
#for j in range(4)
  w${j}: Unit,
#end
#for piece in range(PIECES)
  numbers${piece}: Numbers,
#end
}

// Columns and units past the edge repeat the last, and never count.
fn fetch_turn(col: u32, wanted: u32) -> Turn {
  let cols = min(col + vec4u(0u, 1u, 2u, 3u), vec4u(p.n - 1u));
  let unit = min(wanted, p.units - 1u);
  var turn: Turn;
#for j in range(4)
  turn.w${j} = unit_fetch(cols[${j}], unit);
#end
  turn.numbers0 = numbers_fetch(cols, group_of(32u * unit));
#if PIECES > 1
  // A row's padding may lie past its last group.
  turn.numbers1 = numbers_fetch(cols, group_of(min(32u * unit + 16u, p.k - 1u)));
#end
  return turn;
}

// Each lane's sums start at another place, which spreads them over the banks.
#let OUTPUTS = ROWS * TEAMS
fn sum_slot(lane: u32, output: u32) -> u32 {
  return lane * ${OUTPUTS}u + (output + lane * ${min(TEAMS, max(8 // NEAR, 1))}u) % ${OUTPUTS}u;
}

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) invocation: u32) {
  // The mask shows the compiler that workgroup indices are in range, so that it drops their checks.
  let thread = invocation & ${THREADS - 1}u;
  let group = group_index(id);
  if (group >= p.groups) { return; }
  prepare_decoder(thread);
  let at = locate(0u);
  let lane = thread % ${NEAR}u + thread / ${NEAR * TEAMS}u * ${NEAR}u;
  let team = thread / ${NEAR}u % ${TEAMS}u;
#if ROWS == 1
  let row = 0u;
  let left = group * ${4 * TEAMS}u;
#else
  let row = (group % p.tiles_down) * ${ROWS}u;
  let left = group / p.tiles_down * ${4 * TEAMS}u;
#end
#for i in range(ROWS)
  var sum${i} = vec4f(0.0);
#end
  // Threads to spare repeat the fetches of others.
#for first in FETCHES
  let x_row${first} = ${f"{first // ALONG}u" if ALONG >= THREADS else f"({first // ALONG}u + thread / {ALONG}u) % {ROWS}u"};
  let x_part${first} = (${first % ALONG}u + thread % ${ALONG}u) * ${RUN}u;
  var x${first} = fetch_part(at.x, row + x_row${first}, x_part${first});
#end
  var next = fetch_turn(left + 4u * team, lane);

  for (var start = 0u; start < p.units; start += ${LANES}u) {
    workgroupBarrier();
#for first in FETCHES
    let place${first} = (x_row${first} * ${PARTS}u + x_part${first} % ${PARTS}u) * ${PITCH}u + x_part${first} / ${PARTS}u;
    let bits${first} = masked(x${first}, start * ${PARTS}u + x_part${first});
#for half in range(RUN)
    staged[place${first} + ${half * PITCH}u] = decode_part(bits${first}${".zwzw" * half});
#end
#end
    workgroupBarrier();
    let turn = next;
    if (start + ${LANES}u < p.units) {
      next = fetch_turn(left + 4u * team, start + ${LANES}u + lane);
#for first in FETCHES
      x${first} = fetch_part(at.x, row + x_row${first}, (start + ${LANES}u) * ${PARTS}u + x_part${first});
#end
    }

#for piece in range(PIECES)
    if (start + lane < p.units) {
#for i in range(ROWS)
      var dots${i} = ${"vec4i(0)" if INTEGERS else "vec4f(0.0)"};
      var x_sum${i} = ${"0i" if INTEGERS else "0.0f"};
#end
#for q in range(8 // PIECES * piece, 8 // PIECES * (piece + 1))
#for j in range(4)
      let c${q}_${j} = ${"level_bytes" if INTEGERS else "levels"}(${quad_of(f"turn.w{j}", q)});
#end
#if not INTEGERS
      let by_depth${q} = transpose(mat4x4f(c${q}_0, c${q}_1, c${q}_2, c${q}_3));
#end
#for i in range(ROWS)
      let x${q}_${i} = staged[lane + ${(i * PARTS + (q // 4 if INTEGERS else q)) * PITCH}u];
#if SHIFT and INTEGERS
      x_sum${i} += dot_bytes(0x01010101u, x${q}_${i}[${q % 4}]);
#elif SHIFT
      x_sum${i} += dot(bitcast<vec4f>(x${q}_${i}), vec4f(1.0));
#end
#for j in range(4)
#if INTEGERS
      dots${i}[${j}] += dot_bytes(c${q}_${j}, x${q}_${i}[${q % 4}]);
#else
      dots${i} = fma(by_depth${q}[${j}], vec4f(bitcast<f32>(x${q}_${i}[${j}])), dots${i});
#end
#end
#end
#end
#for i in range(ROWS)
#if INTEGERS
      let x_scale${i} = bitcast<f32>(x_scales_bits(at.x_scales + min(row + ${i}u, p.m - 1u) * p.x_scales_row + group_of(32u * (start + lane))));
      let of_levels${i} = vec4f(dots${i} >> vec4u(${LEVEL_SHIFT}u)) * x_scale${i};
      sum${i} = add_group(sum${i}, turn.numbers0, of_levels${i}, f32(x_sum${i}) * x_scale${i});
#else
      sum${i} = add_group(sum${i}, turn.numbers${piece}, dots${i}, x_sum${i});
#end
#end
    }
#end
  }

  // HELPERS threads each add up some of the lanes' sums for an output, and then the first adds up theirs.
#let HELPERS = min(LANES // ROWS, 8)
  workgroupBarrier();
#for i in range(ROWS)
  staged[sum_slot(lane, ${i * TEAMS}u + team)] = bitcast<vec4u>(sum${i});
#end
  workgroupBarrier();
  var total = vec4f(0.0);
  if (thread < ${HELPERS * OUTPUTS}u) {
#for other in range(0, LANES, HELPERS)
    total += bitcast<vec4f>(staged[sum_slot(thread / ${OUTPUTS}u + ${other}u, thread % ${OUTPUTS}u)]);
#end
  }
  workgroupBarrier();
  staged[thread] = bitcast<vec4u>(total);
  workgroupBarrier();
  if (thread < ${OUTPUTS}u) {
#for other in range(1, HELPERS)
    total += bitcast<vec4f>(staged[thread + ${other * OUTPUTS}u]);
#end
    finish(at, row + thread / ${TEAMS}u, left + thread % ${TEAMS}u * 4u, total);
  }
}
