// One pass of the Walsh-Hadamard transform: each workgroup reads a tile once, transforms it, and writes it once.
//
// From the top, the bits of an element's index in the tile give its row, its point (the index along the transformed
// axis) and its column. Columns are there when another axis is closer in memory than the transformed one.
// The transform is one butterfly for each bit of the point. The lowest two bits of the index lie within a vec4.
// The others take turns in registers: in each round, a thread holds the vec4s that differ only in that round's
// bits. Between rounds the tile passes through workgroup memory.
//
// TILE_BITS, POINT_BITS, COLUMN_BITS  the sizes, as powers of two
// IN_VECTOR  which of the two lowest bits take a butterfly
// ROUNDS     for each round: `places`, the vec4 index of each register relative to the thread's first one;
//            `spread`, the (mask, shift) pairs that make that first index out of the thread's;
//            `butterflies`, the distances between the registers that are combined
// PARTS      1, or 2 to pass half of each vec4 at a time, in half the workgroup memory
// SOURCE     "x", or "out" when the pass is in place
#include "common.wgsl"
#let REGISTERS = len(ROUNDS[0].places)
#let VECTORS = 1 << (TILE_BITS - 2)
#let RUN = "col" if COLUMN_BITS else "point"

#if len(ROUNDS) > 1
var<workgroup> tile: array<vec${4 // PARTS}f, ${VECTORS}>;

// Folding high bits into the low ones puts neighbouring threads on different banks in every round.
fn slot(vector: u32) -> u32 {
#if PARTS == 1
  return vector ^ (((vector >> 3u) ^ (vector >> 6u)) & 7u);
#else
  return vector ^ (((vector >> 4u) ^ (vector >> 8u)) & 15u);
#end
}
#end

// One vec4 of the tile, as a run in each operand.
struct Run {
  at: Place,
  last: u32,
  exists: bool,
}

fn find(group: u32, vector: u32) -> Run {
  let index = vector * 4u;
  let point = (index >> ${COLUMN_BITS}u) & ${(1 << POINT_BITS) - 1}u;
#if COLUMN_BITS
  let row = ((group / p.tiles_across) << ${TILE_BITS - POINT_BITS - COLUMN_BITS}u) + (index >> ${POINT_BITS + COLUMN_BITS}u);
  let col = ((group % p.tiles_across) << ${COLUMN_BITS}u) + (index & ${(1 << COLUMN_BITS) - 1}u);
  var run = Run(locate(row), p.cols - 1u - col, row < p.rows && col < p.cols);
#else
  let row = (group << ${TILE_BITS - POINT_BITS}u) + (index >> ${POINT_BITS}u);
  var run = Run(locate(row), 3u, ${"true" if POINT_BITS == TILE_BITS else "row < p.rows"});
#end
#for name in OPERANDS
  run.at.${name} += point * p.${name}_point${f" + col * p.{name}_col" if COLUMN_BITS else ""};
#end
  return run;
}

fn fetch(run: Run) -> vec4u {
  var bits = vec4u(0u);
  if (run.exists) { bits = ${SOURCE}_fetch(run.at.${SOURCE}, p.${SOURCE}_${RUN}, run.last); }
  return bits;
}

fn begin(run: Run, bits: vec4u) -> vec4f {
  var v = ${SOURCE}_decode(bits);
#if "signs_before" in OPERANDS
  if (run.exists) { v *= signs_before_load(run.at.signs_before, p.signs_before_${RUN}, run.last); }
#end
#if 0 in IN_VECTOR
  v = vec4f(v.x + v.y, v.x - v.y, v.z + v.w, v.z - v.w);
#end
#if 1 in IN_VECTOR
  v = vec4f(v.xy + v.zw, v.xy - v.zw);
#end
  return v;
}

fn finish(run: Run, sum: vec4f) {
  if (!run.exists) { return; }
  var v = sum * p.scale;
#if "signs_after" in OPERANDS
  v *= signs_after_load(run.at.signs_after, p.signs_after_${RUN}, run.last);
#end
  out_store(run.at.out, p.out_${RUN}, run.last, v);
}

@compute @workgroup_size(${VECTORS // REGISTERS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let group = group_index(id);
  if (group >= p.groups) { return; }

#for r, round in enumerate(ROUNDS)
  let first${r} = ${" | ".join(f"((thread & {mask}u) << {shift}u)" for mask, shift in round.spread)};
#if r == 0
#for i, place in enumerate(round.places)
  let run${i} = find(group, first0 | ${place}u);
  let bits${i} = fetch(run${i});
#end
#for i in range(REGISTERS)
  var v${i} = begin(run${i}, bits${i});
#end
#else
#for part in ["xyzw"] if PARTS == 1 else ["xy", "zw"]
#if part == "zw"
  workgroupBarrier();
#end
  // A thread first writes only the slots that it last read, so that needs no barrier.
#for i, place in enumerate(ROUNDS[r - 1].places)
  tile[slot(first${r - 1}) ^ slot(${place}u)] = v${i}.${part};
#end
  workgroupBarrier();
#for i, place in enumerate(round.places)
  let ${part}${r}_${i} = tile[slot(first${r}) ^ slot(${place}u)];
#end
#end
#for i in range(REGISTERS)
  v${i} = ${f"xyzw{r}_{i}" if PARTS == 1 else f"vec4f(xy{r}_{i}, zw{r}_{i})"};
#end
#end
#for distance in round.butterflies
#for i in range(REGISTERS)
#if not i & distance
  { let low = v${i}; v${i} = low + v${i + distance}; v${i + distance} = low - v${i + distance}; }
#end
#end
#end
#end

#for i, place in enumerate(ROUNDS[-1].places)
  finish(find(group, first${len(ROUNDS) - 1} | ${place}u), v${i});
#end
}
