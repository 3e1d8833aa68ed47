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
// PARTS      1, or 2 or 4 to pass a part of each vec4 at a time, in that much less workgroup memory
// ORDER      that of the coefficients. Unless it is natural, STORES has each vec4 that a thread stores: its index
//            relative to the thread's first one, and the register and component of each of its elements
// TURNED     whether the point lies below the column until the store, as it does in x
// CHECKS     None for floats. For int32, "sums" or "halves", as `Checked` in plan/specs.py describes
// FOLDS      whether tiles come in pairs, the halves of a row. Each starts as the sum or the difference of both
// SOURCE     "x", or "out" when the pass is in place
#include "common.wgsl"
#let KIND = "i32" if CHECKS else "f32"
#let REGISTERS = len(ROUNDS[0].places)
#let VECTORS = 1 << (TILE_BITS - 2)
#let COMPONENTS = ["xyzw"[i : i + 4 // PARTS] for i in range(0, 4, 4 // PARTS)]
#let STORED_RUN = "col" if COLUMN_BITS else "point"
#let RUN = "point" if TURNED else STORED_RUN

alias Four = vec4<${KIND}>;

#if CHECKS
var<private> wrong: i32;

#end
#for width in (2, 4)
fn butterfly${width}(a: vec${width}<${KIND}>, b: vec${width}<${KIND}>) -> array<vec${width}<${KIND}>, 2> {
#if CHECKS == "halves"
  let difference = (a >> vec${width}(1u)) - (b >> vec${width}(1u));
  let sum = difference + b;
  let telltale = a ^ b;
#else
  let difference = a - b;
  let sum = a + b;
#if CHECKS
  let telltale = ((a ^ sum) & (b ^ sum)) | ((a ^ b) & (a ^ difference));
#end
#end
#if CHECKS
  wrong |= ${" | ".join(f"telltale[{i}]" for i in range(width))};
#end
  return array(sum, difference);
}
#end

#if len(ROUNDS) > 1
var<workgroup> tile: array<${KIND if PARTS == 4 else f"vec{4 // PARTS}<{KIND}>"}, ${VECTORS}>;

// Folding high bits into the low ones puts neighbouring threads on different banks in every round.
fn slot(vector: u32) -> u32 {
#let FOLD = 2 + PARTS.bit_length()
  return vector ^ ((${" ^ ".join(f"(vector >> {shift}u)" for shift in range(FOLD, max(TILE_BITS - 2, FOLD + 1), FOLD))}) & ${(1 << FOLD) - 1}u);
}
#end

// One vec4 of the tile, as a run in each operand.
struct Run {
  at: Place,
  last: u32,
  exists: bool,
}

// The index of the first element of a vec4 that the rounds count.
fn upright(vector: u32) -> u32 {
  let index = vector * 4u;
#if TURNED
  let both = ${(1 << POINT_BITS + COLUMN_BITS) - 1}u;
  return (index & ~both) | ((index << ${COLUMN_BITS}u) & both) | ((index & both) >> ${POINT_BITS}u);
#else
  return index;
#end
}

fn find(group: u32, index: u32) -> Run {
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

#if FOLDS
// The same run in the other half of the row.
fn partner(run: Run, group: u32) -> Run {
  var other = run;
  other.at.x += (1u - 2u * (group & 1u)) * (p.x_point << ${POINT_BITS}u);
  return other;
}
#end

fn begin(run: Run, given: Four) -> Four {
  var v = given;
#if "signs_before" in OPERANDS
  if (run.exists) { v *= signs_before_load(run.at.signs_before, p.signs_before_${RUN}, ${"3u" if TURNED else "run.last"}); }
#end
#if 0 in IN_VECTOR
  let pairs = butterfly2(v.xz, v.yw);
  v = Four(pairs[0], pairs[1]).xzyw;
#end
#if 1 in IN_VECTOR
  let halves = butterfly2(v.xy, v.zw);
  v = Four(halves[0], halves[1]);
#end
  return v;
}

fn scaled(run: Run, sum: Four) -> Four {
  var v = sum${"" if CHECKS else " * p.scale"};
#if "signs_after" in OPERANDS
  v *= signs_after_load(run.at.signs_after, p.signs_after_${STORED_RUN}, run.last);
#end
  return v;
}

#if not OPERANDS["out"].wide
fn finish(run: Run, sum: Four) {
  if (run.exists) { out_store(run.at.out, p.out_${STORED_RUN}, run.last, scaled(run, sum)); }
}
#end

#if ORDER != "natural"
// Where the element at `index` of the tile belongs. Dyadic order reverses the bits of the point, and sequency order
// then undoes a Gray code. All this is linear over XOR, so a thread needs it only for its first element.
fn ordered(group: u32, index: u32) -> u32 {
  let point = (index >> ${COLUMN_BITS}u) & ${(1 << POINT_BITS) - 1}u;
  var rank = reverseBits(point) >> ${32 - POINT_BITS}u;
#for shift in (1, 2, 4, 8) if ORDER != "dyadic" else ()
  rank ^= rank >> ${shift}u;
#end
#if ORDER == "zigzag"
  rank ^= (${"group" if POINT_BITS == TILE_BITS else f"(index >> {POINT_BITS}u)"} & 1u) * ${(1 << POINT_BITS) - 1}u;
#end
  return index ^ ((point ^ rank) << ${COLUMN_BITS}u);
}
#end

@compute @workgroup_size(${VECTORS // REGISTERS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let group = group_index(id);
  if (group >= p.groups) { return; }

#for r, round in enumerate(ROUNDS)
  let first${r} = ${" | ".join(f"((thread & {mask}u) {'<<' if shift >= 0 else '>>'} {abs(shift)}u)" for mask, shift in round.spread)};
#if r == 0
#for i, place in enumerate(round.places)
  let run${i} = find(group, upright(first0) | upright(${place}u));
  let bits${i} = ${f"bits{i - 1}.zwzw" if OPERANDS[SOURCE].wide and i % 2 else f"fetch(run{i})"};
#if FOLDS
  let other${i} = ${f"other{i - 1}.zwzw" if OPERANDS[SOURCE].wide and i % 2 else f"fetch(partner(run{i}, group))"};
#end
#end
#for i in range(REGISTERS)
#if FOLDS
  var v${i} = begin(run${i}, x_decode(other${i}) + x_decode(bits${i}) * select(1.0, -1.0, (group & 1u) != 0u));
#else
  var v${i} = begin(run${i}, ${SOURCE}_decode(bits${i}));
#end
#end
#else
#for part in COMPONENTS
#if part != COMPONENTS[0]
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
  v${i} = Four(${", ".join(f"{part}{r}_{i}" for part in COMPONENTS)});
#end
#end
#for distance in round.butterflies
#for i in range(REGISTERS)
#if not i & distance
  { let both = butterfly4(v${i}, v${i + distance}); v${i} = both[0]; v${i + distance} = both[1]; }
#end
#end
#end
#end

#if CHECKS
  if (${"(wrong & 1) != 0" if CHECKS == "halves" else "wrong < 0"}) { out_faults_put(p.out_faults_offset, 1u); }
#end
  let first = first${len(ROUNDS) - 1};
#if ORDER != "natural"
  let to = ordered(group, upright(first));
#for place, elements in STORES
  {
    let v = Four(${", ".join(f"v{i}[{component}]" for i, component in elements)});
    finish(find(group, (to & ~3u) ^ ${4 * place}u), select(v, v.wzyx, (to & 3u) != 0u));
  }
#end
#elif OPERANDS["out"].wide
#for i, place in list(enumerate(ROUNDS[-1].places))[::2]
  {
    let run = find(group, upright(first | ${place}u));
    let next = find(group, upright(first | ${place + 1}u));
    if (run.exists) { out_store_eight(run.at.out, scaled(run, v${i}), scaled(next, v${i + 1})); }
  }
#end
#else
#for i, place in enumerate(ROUNDS[-1].places)
  finish(find(group, upright(first | ${place}u)), v${i});
#end
#end
}
