// What the transforms by kron(base, Sylvester) share. A row is ORDER runs of 2^RUN_BITS points. Once the base has mixed
// them, the runs pass through workgroup memory for the butterflies within each, CHUNK vec4s from every thread at a time.
//
// BASE_ALONE  whether a run is a stretch of columns, and takes no butterflies
// LANES       the vec4s in one run of all the workgroup's rows together
// ROUNDS      (lowest bit, number of bits) of the vec4 index for each round of butterflies
// SOURCE      "x", or "out" when the pass is in place
#include "common.wgsl"
#let PER_RUN = 1 << (RUN_BITS - 2)

var<workgroup> tile: array<vec4f, ${CHUNK * THREADS}>;

// Folding high bits into the low three spreads neighbouring threads over the banks.
fn slot(vector: u32) -> u32 {
  return vector ^ (((vector >> 3u) ^ (vector >> 6u)) & 7u);
}

fn offset(point: u32, run_step: u32, step: u32) -> u32 {
  return (point >> ${RUN_BITS}u) * run_step + (point & ${(1 << RUN_BITS) - 1}u) * step;
}

fn decode(at: Place, point: u32, bits: vec4u) -> vec4f {
  var v = ${SOURCE}_decode(bits);
#if "signs_before" in OPERANDS
  v *= signs_before_load(at.signs_before + offset(point, p.signs_before_run, p.signs_before_point), p.signs_before_point, 3u);
#end
  return v;
}

fn within_vector(v: vec4f) -> vec4f {
#if BASE_ALONE
  return v;
#else
  let pairs = vec4f(v.x + v.y, v.x - v.y, v.z + v.w, v.z - v.w);
  return vec4f(pairs.xy + pairs.zw, pairs.xy - pairs.zw);
#end
}

// `vector` counts through all of the workgroup's runs: those of one base row lie side by side.
fn finish(group: u32, vector: u32, sum: vec4f) {
  let row = group * ${LANES // PER_RUN}u + (vector % ${LANES}u) / ${PER_RUN}u;
  if (row >= p.rows || vector >= ${ORDER * LANES}u) { return; }
  let at = locate(row);
  let point = ((vector / ${LANES}u) << ${RUN_BITS}u) + (vector % ${PER_RUN}u) * 4u;
  var v = sum * p.scale;
#if "signs_after" in OPERANDS
  v *= signs_after_load(at.signs_after + offset(point, p.signs_after_run, p.signs_after_point), p.signs_after_point, 3u);
#end
  out_store(at.out + offset(point, p.out_run, p.out_point), p.out_point, 3u, v);
}

// Transforms and stores the `count` vec4s in the tile, the first of which is number `start`.
fn butterflies(group: u32, thread: u32, start: u32, count: u32) {
#for r, (low, bits) in enumerate(ROUNDS)
  workgroupBarrier();
  for (var item = thread; item < (count >> ${bits}u); item += ${THREADS}u) {
    let first = ((item >> ${low}u) << ${low + bits}u) | (item & ${(1 << low) - 1}u);
#for i in range(1 << bits)
    var v${i} = tile[slot(first) ^ slot(${i << low}u)];
#end
#for distance in (1 << bit for bit in range(bits))
#for i in range(1 << bits)
#if not i & distance
    { let low = v${i}; v${i} = low + v${i + distance}; v${i + distance} = low - v${i + distance}; }
#end
#end
#end
#for i in range(1 << bits)
#if r + 1 < len(ROUNDS)
    tile[slot(first) ^ slot(${i << low}u)] = v${i};
#else
    finish(group, start + first + ${i << low}u, v${i});
#end
#end
  }
#end
}
