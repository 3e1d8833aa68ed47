// Few rows times a packed weight. A workgroup does ROWS rows of x and four columns for each team, whose LANES threads
// share out the units of 32 depths. x passes through workgroup memory, UNROLL units a lane at a time.
// With "x_scales" it holds int8 codes.
//
// PIECES  1 if a unit lies within one group, else 2
#include "common.wgsl"
#include "epilogue.wgsl"
#include "decoder.wgsl"
#let INTEGERS = "x_scales" in OPERANDS
// The vec4s that a unit takes in x.
#let PARTS = 2 if INTEGERS else 8
#let UNITS = LANES * UNROLL
#let TEAMS = THREADS // LANES

// For each row, part-major, so that neighbouring lanes read neighbours. The lanes' sums meet here at the end.
var<workgroup> staged: array<vec4u, ${max(ROWS * PARTS * UNITS, ROWS * THREADS)}>;

// The XOR keeps the threads that stage one unit off each other's banks.
fn slot(row: u32, part: u32, unit: u32) -> u32 {
  return (row * ${PARTS}u + part) * ${UNITS}u + (unit ^ part);
}

fn fetch_part(base: u32, row: u32, part: u32) -> vec4u {
  let first = base + min(row, p.m - 1u) * p.x_row;
#if INTEGERS
  return x_fetch(first + min(part, p.units * 2u - 1u) * 4u, 1u, 3u);
#else
  let k = min(part * 4u, (p.k - 1u) & ~3u);
  return x_fetch(first + k * p.x_col, p.x_col, p.k - 1u - k);
#end
}

fn decode_part(bits: vec4u, part: u32) -> vec4u {
#if INTEGERS
  return bits;
#else
  return select(vec4u(0u), bitcast<vec4u>(x_decode(bits)), part * 4u + vec4u(0u, 1u, 2u, 3u) < vec4u(p.k));
#end
}

#if INTEGERS
#include "dot_bytes.wgsl"
#end

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) invocation: u32) {
  // The mask shows the compiler that workgroup indices are in range, so that it drops their checks.
  let thread = invocation & ${THREADS - 1}u;
  let group = group_index(id);
  if (group >= p.groups) { return; }
  prepare_decoder(thread);
  let at = locate(0u);
#if ROWS == 1
  let lane = thread % ${LANES}u;
  let team = thread / ${LANES}u;
#else
  // Reading x is then the bottleneck, so neighbouring threads read the same of it.
  let lane = thread / ${TEAMS}u;
  let team = thread % ${TEAMS}u;
#end
  let row = (group % p.tiles_down) * ${ROWS}u;
  let col = (group / p.tiles_down) * ${4 * TEAMS}u + team * 4u;
  // Columns past the edge repeat the last, and are never stored.
  let cols = min(col + vec4u(0u, 1u, 2u, 3u), vec4u(p.n - 1u));
#for i in range(ROWS)
  var sum${i} = vec4f(0.0);
#end

#let TURNS = range(0, ROWS * PARTS * UNITS, THREADS)
#for first in TURNS
  let index${first} = (${first}u + thread) % ${ROWS * PARTS * UNITS}u;
  let part${first} = index${first} % ${PARTS * UNITS}u;
  var next_x${first}: vec4u;
#end
#for u in range(UNROLL)
  var next_numbers${u}: array<Numbers, ${PIECES}>;
  var next_w${u}: array<Unit, 4>;
#end

  // Each turn fetches the units from `ahead` on, and meanwhile multiplies those that the turn before fetched.
  for (var ahead = 0u; ahead < p.units + ${UNITS}u; ahead += ${UNITS}u) {
    let start = ahead - ${UNITS}u;
    workgroupBarrier();
#for first in TURNS
    if (${first}u + thread < ${ROWS * PARTS * UNITS}u) {
      let place = slot(index${first} / ${PARTS * UNITS}u, part${first} % ${PARTS}u, part${first} / ${PARTS}u);
      staged[place] = decode_part(next_x${first}, start * ${PARTS}u + part${first});
    }
#end
#for u in range(UNROLL)
#for piece in range(PIECES)
    let numbers${u}_${piece} = next_numbers${u}[${piece}];
#end
#for j in range(4)
    let w${u}_${j} = next_w${u}[${j}];
#end
#end
    workgroupBarrier();

    if (ahead < p.units) {
#for u in range(UNROLL)
      let unit${u} = min(ahead + ${LANES * u}u + lane, p.units - 1u);
#for j in range(4)
      next_w${u}[${j}] = unit_fetch(cols[${j}], unit${u});
#end
#for piece in range(PIECES)
      // A row's padding may lie past its last group.
      next_numbers${u}[${piece}] = numbers_fetch(cols, group_of(${f"min(32u * unit{u} + 16u, p.k - 1u)" if piece else f"32u * unit{u}"}));
#end
#end
#for first in TURNS
      next_x${first} = fetch_part(at.x, row + index${first} / ${PARTS * UNITS}u, ahead * ${PARTS}u + part${first});
#end
    }
    if (ahead == 0u) { continue; }

#for u, piece in [(u, piece) for u in range(UNROLL) for piece in range(PIECES)]
    if (start + ${LANES * u}u + lane < p.units) {
#for i in range(ROWS)
      var dots${i} = ${"vec4i(0)" if INTEGERS else "vec4f(0.0)"};
      var x_sum${i} = ${"0i" if INTEGERS else "0.0f"};
#end
#for q in range(8 // PIECES * piece, 8 // PIECES * (piece + 1))
#for i in range(ROWS)
      let x${q}_${i} = staged[slot(${i}u, ${q // 4 if INTEGERS else q}u, ${LANES * u}u + lane)];
#if SHIFT and INTEGERS
      x_sum${i} += dot_bytes(0x01010101u, x${q}_${i}[${q % 4}]);
#elif SHIFT
      x_sum${i} += dot(bitcast<vec4f>(x${q}_${i}), vec4f(1.0));
#end
#end
#for j in range(4)
      let c${q}_${j} = ${"level_bytes" if INTEGERS else "levels"}(${quad_of(f"w{u}_{j}", q)});
#for i in range(ROWS)
#if INTEGERS
      dots${i}[${j}] += dot_bytes(c${q}_${j}, x${q}_${i}[${q % 4}]);
#else
#for d in range(4)
      dots${i}[${j}] = fma(c${q}_${j}[${d}], bitcast<f32>(x${q}_${i}[${d}]), dots${i}[${j}]);
#end
#end
#end
#end
#end
#for i in range(ROWS)
#if INTEGERS
      let x_scale${i} = bitcast<f32>(x_scales_bits(at.x_scales + min(row + ${i}u, p.m - 1u) * p.x_scales_row + group_of(32u * (start + ${LANES * u}u + lane))));
      let of_levels${i} = vec4f(dots${i} >> vec4u(${LEVEL_SHIFT}u)) * x_scale${i};
      sum${i} = add_group(sum${i}, numbers${u}_0, of_levels${i}, f32(x_sum${i}) * x_scale${i});
#else
      sum${i} = add_group(sum${i}, numbers${u}_${piece}, dots${i}, x_sum${i});
#end
#end
    }
#end
  }

  // Each team's sums start at another place, which spreads them over the banks.
  workgroupBarrier();
#for i in range(ROWS)
  staged[${THREADS * i}u + team * ${LANES}u + (lane + team + ${i}u) % ${LANES}u] = bitcast<vec4u>(sum${i});
#end
  workgroupBarrier();
  if (lane < ${ROWS}u) {
    let first = lane * ${THREADS}u + team * ${LANES}u;
    var total = vec4f(0.0);
#for other in range(LANES)
    total += bitcast<vec4f>(staged[first + ((team + lane + ${other}u) % ${LANES}u)]);
#end
    finish(at, row + lane, col, total);
  }
}
