// What a quantised layer does to its input, in workgroup memory: x is gated, normalised, multiplied by the factors and
// rotated. Its operands are "x", and as far as they are needed "gate", "norm" and "factors".
//
// RUNS   the runs of four values that a workgroup prepares
// WHOLE  whether they cover the row
// BLOCK  the length of the rotation's blocks: a power of two from 4 to 4 · RUNS, or 1 for none
// GATE   the gate's activation
#let HELD = range(0, RUNS, THREADS)

var<workgroup> prepared: array<vec4f, ${RUNS + RUNS // 8}>;
var<workgroup> totals: array<vec4f, ${THREADS}>;

// A gap after each unit of 32 values keeps threads that read different units on different banks.
fn slot_of(run: u32) -> u32 {
  return run + run / 8u;
}

#for name in [name for name in ("x", "gate", "norm", "factors") if name in OPERANDS]
fn ${name}_run(row: u32, run: u32) -> vec4f {
  let col = min(4u * run, (p.k - 1u) & ~3u);
  return ${name}_load(p.${name}_offset + row * p.${name}_row + col * p.${name}_col, p.${name}_col, p.k - 1u - col);
}
#end

fn within_row(values: vec4f, run: u32) -> vec4f {
  return select(vec4f(0.0), values, 4u * run + vec4u(0u, 1u, 2u, 3u) < vec4u(p.k));
}

fn gated_run(row: u32, run: u32) -> vec4f {
  var values = x_run(row, run);
#if "gate" in OPERANDS
  let gate = gate_run(row, run);
  values *= vec4f(${", ".join(f"{GATE}(gate.{lane})" for lane in "xyzw")});
#end
  return within_row(values, run);
}

#if "norm" in OPERANDS
// Squares are summed at three scales, of which one neither overflows nor vanishes. The scales, and eps at each, are
// parameters, because a compiler may square a factor by itself.
fn squares_of(values: vec4f) -> vec4f {
  let shrunk = values * p.shrink;
  let grown = values * p.grow;
  return vec4f(dot(values, values), dot(shrunk, shrunk), dot(grown, grown), 0.0);
}

// The two numbers whose product is 1 / √(mean square + eps), from each thread's sums.
fn norm_factors(thread: u32, squares: vec4f) -> vec2f {
  totals[thread] = squares;
  workgroupBarrier();
  if (thread < 16u) { totals[thread] = ${" + ".join(f"totals[thread + {i}u]" for i in range(0, THREADS, 16))}; }
  workgroupBarrier();
  let means = (${" + ".join(f"totals[{i}].xyz" for i in range(16))}) / f32(p.k) + vec3f(p.eps, p.eps_shrunk, p.eps_grown);
  // As bits, an infinity and a NaN are larger than any number.
  let size = bitcast<u32>(means.x);
  if (size >= bitcast<u32>(0x1p100f)) { return vec2f(p.shrink, inverseSqrt(means.y)); }
  if (size < bitcast<u32>(0x1p-80f)) { return vec2f(p.grow, inverseSqrt(means.z)); }
  return vec2f(1.0, inverseSqrt(means.x));
}
#end

fn butterflies(v: vec4f) -> vec4f {
  let pairs = v.xxzz + v.yyww * vec4f(1.0, -1.0, 1.0, -1.0);
  return pairs.xyxy + pairs.zwzw * vec4f(1.0, 1.0, -1.0, -1.0);
}

// Fills `prepared` with the runs of a row from `first` on, and zeros past its end. It ends with a barrier.
fn prepare_input(row: u32, first: u32, thread: u32) {
#for i in HELD
  let run${i} = first + ${i}u + thread;
  var values${i} = gated_run(row, run${i});
  let gains${i} = ${" * ".join([f"vec4f({BLOCK**-0.5})", *(f"{name}_run(0u, run{i})" for name in ("norm", "factors") if name in OPERANDS)])};
#end
#if "norm" in OPERANDS
#if WHOLE
  let squares = ${" + ".join(f"squares_of(values{i})" for i in HELD)};
#else
  var squares = vec4f(0.0);
  for (var run = thread; 4u * run < p.k; run += ${4 * THREADS}u) {
    squares += ${" + ".join(f"squares_of(gated_run(row, run + {i * THREADS}u))" for i in range(4))};
  }
#end
  let factors = norm_factors(thread, squares);
#end
#for i in HELD
#if "norm" in OPERANDS
  values${i} = values${i} * factors.x * factors.y;
#end
  if (${i}u + thread < ${RUNS}u) {
    prepared[slot_of(${i}u + thread)] = ${"butterflies" * (BLOCK > 1)}(within_row(values${i} * gains${i}, run${i}));
  }
#end
  workgroupBarrier();

  // Each round combines four runs that lie `apart`, or the last round two.
#for apart in [4**level for level in range(8) if 4**level < BLOCK // 4]
#let count = min(BLOCK // 4 // apart, 4)
  for (var i = thread; i < ${RUNS // count}u; i += ${THREADS}u) {
    let run = i / ${apart}u * ${apart * count}u + i % ${apart}u;
#for j in range(count)
    let v${j} = prepared[slot_of(run + ${j * apart}u)];
#end
#for j, result in enumerate(["v0 + v1", "v0 - v1"] if count == 2 else [f"(v0 {a} v1) {b} (v2 {a} v3)" for b in "+-" for a in "+-"])
    prepared[slot_of(run + ${j * apart}u)] = ${result};
#end
  }
  workgroupBarrier();
#end
}
