// Many rows of int8 codes times a packed weight. A workgroup computes BM×BN results, a unit of 32 depths at a time, and
// each thread TM×TN of them. While one unit is multiplied out of workgroup memory, the next is fetched into registers.
//
// UNBROKEN  whether a row is one group. Otherwise the sums are scaled after every p.units_per_group
#include "common.wgsl"
#include "epilogue.wgsl"
#include "decoder.wgsl"
#include "dot_bytes.wgsl"
#let ACROSS, DOWN = BN // TN, BM // TM
#let THREADS = ACROSS * DOWN
// With a thread for each line of both, some fetch x and the others the weight.
#let FIRST_FOR_WEIGHT = BM if BM + BN <= THREADS else 0
#let X_JOBS, WEIGHT_JOBS = range(-(-BM // THREADS)), range(-(-BN // THREADS))
#let SUMS = [(i, j) for i in range(TM) for j in range(TN // 4)]

// Each half of the unit, for each line that a thread has, for each thread. A vec4 holds 16 codes.
var<workgroup> x_tile: array<array<array<vec4u, ${DOWN}>, ${TM}>, 2>;
var<workgroup> weight_tile: array<array<array<vec4u, ${ACROSS}>, ${TN}>, 2>;

// A thread's columns come in runs of four.
fn column_of(place: u32, line: u32) -> u32 {
  return (line / 4u * ${ACROSS}u + place) * 4u + line % 4u;
}

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let group = group_index(id);
  if (group >= p.groups) { return; }
  prepare_decoder(thread);
  let at = locate(0u);
  let top = (group % p.tiles_down) * ${BM}u;
  let left = (group / p.tiles_down) * ${BN}u;
  // Each 32 threads cover 4×8 places, so that they share their reads of the tiles.
  let down = ((thread & 1u) | ((thread >> 3u) & 2u) | (((thread >> 5u) / ${ACROSS // 8}u) << 2u)) % ${DOWN}u;
  let across = ((thread >> 1u) & 7u) | (((thread >> 5u) % ${ACROSS // 8}u) << 3u);

  // Lines past the edge repeat the last, and are never stored.
#for job in X_JOBS
  let x_job${job} = thread + ${job * THREADS}u;
  let x_line${job} = at.x + min(top + x_job${job}, p.m - 1u) * p.x_row;
  var x_next${job} = array<vec4u, 2>(x_fetch(x_line${job}, 1u, 3u), x_fetch(x_line${job} + 4u, 1u, 3u));
#end
#for job in WEIGHT_JOBS
  let weight_job${job} = thread + ${job * THREADS}u - ${FIRST_FOR_WEIGHT}u;
  let weight_line${job} = min(left + column_of(weight_job${job} % ${ACROSS}u, weight_job${job} / ${ACROSS}u), p.n - 1u);
  var weight_next${job} = unit_fetch(weight_line${job}, 0u);
#end
#for i, j in SUMS
  var dots${i}_${j} = vec4i(0);
  var sum${i}_${j} = vec4f(0.0);
#end
#for i in range(TM if SHIFT else 0)
  var x_sum${i} = 0i;
#end

  var scaled = 0u;
  for (var unit = 1u; unit <= p.units; unit++) {
    workgroupBarrier();
#for job in X_JOBS
    if (x_job${job} < ${BM}u) {
#for half in range(2)
      x_tile[${half}][x_job${job} / ${DOWN}u][x_job${job} % ${DOWN}u] = x_next${job}[${half}];
#end
      let next = x_line${job} + min(unit, p.units - 1u) * 8u;
      x_next${job} = array<vec4u, 2>(x_fetch(next, 1u, 3u), x_fetch(next + 4u, 1u, 3u));
    }
#end
#for job in WEIGHT_JOBS
    if (weight_job${job} < ${BN}u) {
#for half in range(2)
      weight_tile[${half}][weight_job${job} / ${ACROSS}u][weight_job${job} % ${ACROSS}u] = vec4u(
#for q in range(4 * half, 4 * half + 4)
        level_bytes(${quad_of(f"weight_next{job}", q)}),
#end
      );
#end
      weight_next${job} = unit_fetch(weight_line${job}, min(unit, p.units - 1u));
    }
#end
    workgroupBarrier();

#if UNROLL
#let HALVES = ("0", "1")
#else
#let HALVES = ("half",)
    for (var half = 0u; half < 2u; half++) {
#end
#for half in HALVES
#for line in range(TN)
    let w_${half}_${line} = weight_tile[${half}][${line}][across];
#end
#for i in range(TM)
    let x_${half}_${i} = x_tile[${half}][${i}][down];
#for q in range(4)
#if SHIFT
    x_sum${i} += dot_bytes(0x01010101u, x_${half}_${i}[${q}]);
#end
#for line in range(TN)
    dots${i}_${line // 4}[${line % 4}] += dot_bytes(w_${half}_${line}[${q}], x_${half}_${i}[${q}]);
#end
#end
#end
#end
#if not UNROLL
    }
#end

#if UNBROKEN
  }
  {
#else
    if (unit != min((scaled + 1u) * p.units_per_group, p.units)) { continue; }
#end
#for j in range(TN // 4)
    let cols${j} = left + column_of(across, ${4 * j}u) + vec4u(0u, 1u, 2u, 3u);
    let numbers${j} = numbers_fetch(min(cols${j}, vec4u(p.n - 1u)), scaled);
#end
#for i in range(TM)
    let x_scale${i} = bitcast<f32>(x_scales_bits(at.x_scales + min(top + ${i * DOWN}u + down, p.m - 1u) * p.x_scales_row + scaled));
#let of_x = f"f32(x_sum{i}) * x_scale{i}" if SHIFT else "0.0"
#for j in range(TN // 4)
    sum${i}_${j} = add_group(sum${i}_${j}, numbers${j}, vec4f(dots${i}_${j} >> vec4u(${LEVEL_SHIFT}u)) * x_scale${i}, ${of_x});
    dots${i}_${j} = vec4i(0);
#end
#if SHIFT
    x_sum${i} = 0i;
#end
#end
    scaled++;
  }

#for i, j in SUMS
  finish(at, top + ${i * DOWN}u + down, left + column_of(across, ${4 * j}u), sum${i}_${j});
#end
}
