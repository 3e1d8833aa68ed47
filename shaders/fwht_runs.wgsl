// What the transforms by kron(base, Sylvester) share. A row is ORDER runs of 2^RUN_BITS points. Once the base has mixed
// them, the runs pass through workgroup memory for the butterflies within each, CHUNK from every thread at a time.
//
// COLUMN_BITS  the lowest bits of a place in a run that count columns, where another axis is closer in memory than the
//              transformed one. They take no butterflies
// WIDTH        the neighbours in a run that a thread mixes: 4, 2 or 1
// LANES        the vec4s in one run of all the workgroup's rows together
// ROUNDS       (lowest bit, number of bits) of the vec4 index for each round of butterflies
// SOURCE       "x", or "out" when the pass is in place
#include "common.wgsl"
#let PER_RUN = 1 << (RUN_BITS - 2)
#let ALONG = "col" if COLUMN_BITS else "point"
#let PIECES = 4 // WIDTH

// Threads may write the elements of an array side by side, but not the components of a vector.
var<workgroup> tile: array<${ {4: "vec4f", 2: "array<vec2f, 2>", 1: "array<f32, 4>"}[WIDTH]}, ${CHUNK * THREADS // PIECES}>;

fn read_tile(i: u32) -> vec4f {
  let pieces = tile[i];
  return vec4f(${", ".join(f"pieces[{j}]" for j in range(PIECES)) if PIECES > 1 else "pieces"});
}

fn write_tile(i: u32, v: vec4f) {
  tile[i] = ${ {4: "v", 2: "array(v.xy, v.zw)", 1: "array(v.x, v.y, v.z, v.w)"}[WIDTH]};
}

// Folding high bits into the low three spreads neighbouring threads over the banks.
fn slot(vector: u32) -> u32 {
  return vector ^ (((vector >> 3u) ^ (vector >> 6u)) & 7u);
}

#for name in OPERANDS
fn ${name}_at(at: Place, index: u32) -> u32 {
  let point = (index & ${(1 << RUN_BITS) - 1}u) >> ${COLUMN_BITS}u;
  let col = index & ${(1 << COLUMN_BITS) - 1}u;
  return at.${name} + (index >> ${RUN_BITS}u) * p.${name}_run + point * p.${name}_point + col * p.${name}_col;
}
#end

fn decode(at: Place, index: u32, bits: vec4u, last: u32) -> vec4f {
  var v = ${SOURCE}_decode(bits);
#if "signs_before" in OPERANDS
  v *= signs_before_load(signs_before_at(at, index), p.signs_before_${ALONG}, last);
#end
  return v;
}

fn within_vector(v: vec4f) -> vec4f {
  let pairs = vec4f(v.x + v.y, v.x - v.y, v.z + v.w, v.z - v.w);
  return vec4f(pairs.xy + pairs.zw, pairs.xy - pairs.zw);
}

// `vector` counts through all of the workgroup's runs: those of one base row lie side by side.
fn finish(group: u32, vector: u32, sum: vec4f) {
  let row = group * ${LANES // PER_RUN}u + (vector % ${LANES}u) / ${PER_RUN}u;
  if (row >= p.rows || vector >= ${ORDER * LANES}u) { return; }
  let at = locate(row);
  let index = ((vector / ${LANES}u) << ${RUN_BITS}u) + (vector % ${PER_RUN}u) * 4u;
  var v = sum * p.scale;
#if "signs_after" in OPERANDS
  v *= signs_after_load(signs_after_at(at, index), p.signs_after_${ALONG}, 3u);
#end
  out_store(out_at(at, index), p.out_${ALONG}, 3u, v);
}

// Transforms and stores the `count` vec4s in the tile, the first of which is number `start`.
fn butterflies(group: u32, thread: u32, start: u32, count: u32) {
#for r, (low, bits) in enumerate(ROUNDS)
  workgroupBarrier();
  for (var item = thread; item < (count >> ${bits}u); item += ${THREADS}u) {
    let first = ((item >> ${low}u) << ${low + bits}u) | (item & ${(1 << low) - 1}u);
#for i in range(1 << bits)
    var v${i} = ${"" if r or COLUMN_BITS else "within_vector"}(read_tile(slot(first) ^ slot(${i << low}u)));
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
    write_tile(slot(first) ^ slot(${i << low}u), v${i});
#else
    finish(group, start + first + ${i << low}u, v${i});
#end
#end
  }
#end
}
