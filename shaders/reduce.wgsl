// A reduction of rows. Each team does one stretch of a row, or of a run of four rows, and leaves its result in "out".
//
// ALONG    whether a load takes neighbours in one row. If not, it takes one element from each row of a run
// UNROLL   the loads that a thread starts before it uses the first
// TERMS    the dtype that elements are converted to
// COMBINE  the scalar function that combines two terms
// FINDS    "maximum" or "minimum" if the index of the result is sought. "out_best" then gets the result itself, and
//          "places" has the index that each element of x stands for
// DIVIDES  whether the result is divided by p.divisor, and with p.root gives its square root
#include "common.wgsl"
#include "functions.wgsl"
#include "team.wgsl"
#let X = OPERANDS["x"]
#let Loaded = "vec4f" if "float" in X.dtype else "vec4i"
#let kind = "u32" if FINDS else "f32" if TERMS == "float32" else "i32"
#let Terms, width = f"vec4<{kind}>", 8 if X.wide else 4

#if FINDS
#let FALLING = FINDS == "minimum"
#include "rank.wgsl"

// Only a higher rank replaces the first state. If none does, all elements are equal, and index 0 is the answer.
struct State {
  value: vec4u,
  index: vec4u,
}

fn merged(a: State, b: State) -> State {
  let second = (b.value > a.value) | ((b.value == a.value) & (b.index < a.index));
  return State(max(a.value, b.value), select(a.index, b.index, second));
}
#else
struct State {
  value: ${Terms},
}

fn combined(a: ${Terms}, b: ${Terms}) -> ${Terms} {
  return vec4(${", ".join(f"{COMBINE}(a.{lane}, b.{lane})" for lane in "xyzw")});
}

fn merged(a: State, b: State) -> State {
  return State(combined(a.value, b.value));
}
#end
#let fields = {"value": kind, "index": "u32"} if FINDS else {"value": kind}

#if "pivot" in OPERANDS
var<private> pivot: ${Loaded};
#end
#if "centre" in OPERANDS
var<private> centre: vec4f;
#end

fn terms_of(x: ${Loaded}) -> ${Terms} {
#if FINDS
  return ranks_of(x);
#elif TERMS == "bool" and Loaded == "vec4f"
  return vec4i((bitcast<vec4u>(x) << vec4u(1u)) != vec4u(0u));
#elif TERMS == "bool"
  return vec4i(x != vec4i(0));
#elif "pivot" not in OPERANDS
  return ${Terms}(x);
#else
#if Loaded == "vec4f"
  let apart = x - pivot;
#else
  // Unsigned, the distance between two int32 cannot overflow.
  let size = vec4f(bitcast<vec4u>(max(x, pivot)) - bitcast<vec4u>(min(x, pivot)));
  let apart = select(size, -size, x < pivot);
#end
  return ${"(apart - centre) * (apart - centre)" if "centre" in OPERANDS else "apart"};
#end
}

#if DIVIDES
fn are_finite(x: vec4f) -> vec4<bool> {
  return (bitcast<vec4u>(x) & vec4u(0x7fffffffu)) < vec4u(0x7f800000u);
}

fn finished(sums: vec4f) -> vec4f {
  var result = sums;
  if (p.divisor == 0.0) {
    let unbounded = select(vec4u(0x7f800000u), vec4u(0x7fc00000u), sums == vec4f(0.0));
    result = select(sums, bitcast<vec4f>(unbounded), are_finite(sums));
  } else if (p.divisor != 1.0) {
    // WGSL's quotient may be 2.5 units off. Dividing what it leaves over makes the mean of equal integers exact.
    let rough = sums / p.divisor;
    let left_over = fma(-rough, vec4f(p.divisor), sums);
    result = select(rough, rough + left_over / p.divisor, are_finite(left_over));
    result = select(sums, result, are_finite(sums));
  }
  return select(result, sqrt(result), are_finite(result) & vec4<bool>(p.root != 0u));
}
#end

#for field, part in fields.items()
var<workgroup> ${field}_parts: array<${part if ALONG else f"vec4<{part}>"}, ${THREADS}>;
#end

// Lane 0 gets the states of its whole team, merged as a tree.
fn over_team(thread: u32, lane: u32, own: State) -> State {
  var state = own;
#if ALONG
#for swizzle in ("zwxy", "yxwz")
  state = merged(state, State(${", ".join(f"state.{field}.{swizzle}" for field in fields)}));
#end
#end
  for (var half = p.lanes / 2u; half > 0u; half /= 2u) {
    if (lane >= half && lane < 2u * half) {
#for field in fields
      ${field}_parts[thread] = state.${field}${".x" * ALONG};
#end
    }
    workgroupBarrier();
    if (lane < half) {
      let other = thread + half * p.spacing;
      state = merged(state, State(${", ".join(f"vec4<{part}>({field}_parts[other])" for field, part in fields.items())}));
    }
  }
  return state;
}

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let me = member_of(group_index(id), thread);
  var run = min(me.team, p.teams - 1u);
  var stretch = 0u;
  var at = origin();
  // Divisions are slow, and a short row is over too soon to hide them.
  if (p.teams > p.runs) {
    let outer = run / p.runs;
    run -= outer * p.runs;
    stretch = outer % p.stretches;
    at = locate(outer / p.stretches);
  }
  // Threads past the last team must still reach every barrier, so they get a stretch of no length.
  let start = stretch * p.stretch;
  let count = select(0u, min(p.stretch, p.length - start), me.team < p.teams);

  // The first row of the run, the gap between its rows, and the last of the four that exists.
#if ALONG
  let row = run;
  let gap = 0u;
  let last = 0u;
#elif X.vector
  let row = 4u * run;
  let gap = 1u;
  let last = 3u;
#else
  // With its rows a quarter of all apart, each of a thread's loads is next to those of its neighbours.
  let row = run;
  let gap = p.runs;
  let last = u32(row + gap < p.rows) + u32(row + 2u * gap < p.rows) + u32(row + 3u * gap < p.rows);
#end
#for name in OPERANDS
  at.${name} += row * p.${name}_row + ${"stretch" if name.startswith("out") else "start"} * p.${name}_col;
#if name in ("pivot", "centre")
  ${name} = ${name}_load(at.${name} - start * p.${name}_col, gap * p.${name}_row, last);
#end
#end

#if ALONG
  // Loads are aligned, wherever the stretch starts. What they bring from before or after it is left out.
  let skew = at.x % ${width}u;
  let loads = select(0u, (skew + count + ${width - 1}u) / ${width}u, count > 0u);
#else
  let loads = count;
#end
  let nothing = ${"vec4u(0u)" if FINDS else f"vec4(bitcast<{kind}>(p.identity))"};
  var state = State(nothing${", vec4u(0u)" if FINDS else ""});
  for (var turn = me.lane; turn < loads; turn += ${UNROLL}u * p.lanes) {
#for u in range(UNROLL)
    let load${u} = turn + ${u}u * p.lanes;
#if ALONG
    let bits${u} = x_fetch(at.x + min(load${u}, loads - 1u) * ${width}u, 1u, 3u);
#else
    let bits${u} = x_fetch(at.x + min(load${u}, loads - 1u) * p.x_col, gap * p.x_row, last);
#end
#end
#let fours = [(u, half) for u in range(UNROLL) for half in range(width // 4)]
#for i, (u, half) in enumerate(fours)
#if ALONG
    let index${i} = vec4u(load${u} * ${width}u + ${4 * half}u - skew) + vec4u(0u, 1u, 2u, 3u);
#else
    let index${i} = vec4u(load${u});
#end
    var terms${i} = terms_of(x_decode(bits${u}${".zwzw" * half}));
#end
    if (index0.x >= count || index${len(fours) - 1}.w >= count) {
#for i in range(len(fours))
      terms${i} = select(nothing, terms${i}, index${i} < vec4u(count));
#end
    }
#if FINDS
#for i in range(len(fours))
    state = State(max(state.value, terms${i}), select(state.index, index${i}, terms${i} > state.value));
#end
#else
#for half in (len(fours) >> shift for shift in range(1, len(fours).bit_length()))
#for i in range(half)
    terms${i} = combined(terms${i}, terms${i + half});
#end
#end
    state.value = combined(state.value, terms0);
#end
  }

  state = over_team(thread, me.lane, state);
  if (me.lane > 0u || me.team >= p.teams) { return; }
#if "out_best" in OPERANDS
  out_best_store(at.out_best, gap * p.out_best_row, last, from_ranks(state.value));
#end
#if "places" in OPERANDS
  let found = at.places + min(vec4u(0u, 1u, 2u, 3u), vec4u(last)) * gap * p.places_row + state.index * p.places_col;
  let result = bitcast<vec4i>(vec4u(${", ".join(f"places_bits(found.{lane})" for lane in "xyzw")}));
#elif FINDS
  let result = bitcast<vec4i>(p.first + start + state.index);
#else
  let result = ${"finished(state.value)" if DIVIDES else "state.value"};
#end
  out_store(at.out, gap * p.out_row, last, result);
}
