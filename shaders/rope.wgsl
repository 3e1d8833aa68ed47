// The rotary embedding. Each thread turns four pairs. With "out_cache", the last 2 · p.kv_heads heads of x are keys
// and values, which go to the row of the cache that their position names. Without "x", it works in place.
//
// INTERLEAVED  whether a pair is two neighbours, rather than one element from each half of a row
#include "common.wgsl"
#let x = "x" if "x" in OPERANDS else "out"

// The upper word of a · b.
fn upper_product(a: u32, b: u32) -> u32 {
  let low = (a & 0xffffu) * (b & 0xffffu);
  let middle = (a & 0xffffu) * (b >> 16u) + (low >> 16u);
  let carried = (a >> 16u) * (b & 0xffffu) + (middle & 0xffffu);
  return (a >> 16u) * (b >> 16u) + (middle >> 16u) + (carried >> 16u);
}

// A pair's angle in units of 2^-32 turns. The product overflows by whole turns, so no position loses any accuracy.
fn angle_of(position: u32, pair: u32) -> u32 {
  let entry = 2u * min(pair, p.pairs - 1u);
  let low = turns_data[entry];
  let if_negative = select(0u, low, position >= 0x80000000u);
  return position * turns_data[entry + 1u] + upper_product(position, low) - if_negative;
}

struct Turn {
  cosine: vec4f,
  sine: vec4f,
}

// By Taylor's series around the nearest quarter turn. WGSL's own sine promises only 11 bits.
fn turn_by(angle: vec4u) -> Turn {
  let quarter = (angle + vec4u(0x20000000u)) >> vec4u(30u);
  let r = vec4f(bitcast<vec4i>(angle - (quarter << vec4u(30u)))) * ${6.283185307179586 / 2**32};
  let z = r * r;
  let sine = r + r * z * (${-1 / 6} + z * (${1 / 120} + z * (${-1 / 5040} + z * ${1 / 362880})));
  let cosine = 1.0 + z * (-0.5 + z * (${1 / 24} + z * (${-1 / 720} + z * ${1 / 40320})));
  let odd = (quarter & vec4u(1u)) != vec4u(0u);
  let side = select(vec4f(1.0), vec4f(-1.0), quarter >= vec4u(2u));
  return Turn(side * select(cosine, -sine, odd), side * select(sine, cosine, odd));
}

// A thread's two runs: their columns, their last elements, and their values.
struct Runs {
  col: vec2u,
  last: vec2u,
  first: vec4f,
  second: vec4f,
}

#for name in [name for name in ("out", "out_cache") if name in OPERANDS]
fn ${name}_write(row: u32, runs: Runs) {
  ${name}_store(row + runs.col.x * p.${name}_col, p.${name}_col, runs.last.x, runs.first);
  if (runs.col.y != runs.col.x) {
    ${name}_store(row + runs.col.y * p.${name}_col, p.${name}_col, runs.last.y, runs.second);
  }
}
#end

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let run = group_index(id) * ${THREADS}u + thread;
  if (run >= p.runs) { return; }
  let pair = run % p.runs_per_row * 4u;
  let token = run / p.runs_per_row % p.tokens;
  let head = run / p.runs_per_row / p.tokens % p.heads;
  let at = locate(run / p.runs_per_row / p.tokens / p.heads);
  let position = positions_data[at.positions + head * p.positions_head + token * p.positions_token];

  var given: Runs;
#if INTERLEAVED
  // The end of a row may have no second run.
  given.col = 2u * pair + vec2u(0u, select(0u, 4u, pair + 2u < p.pairs));
  given.last = 2u * p.pairs - 1u - given.col;
#else
  given.col = vec2u(pair, p.pairs + pair);
  given.last = vec2u(p.pairs - 1u - pair);
#end
  let row = at.${x} + head * p.${x}_head + token * p.${x}_token;
  given.first = ${x}_load(row + given.col.x * p.${x}_col, p.${x}_col, given.last.x);
  given.second = ${x}_load(row + given.col.y * p.${x}_col, p.${x}_col, given.last.y);

  let turn = turn_by(vec4u(${", ".join(f"angle_of(position, pair + {i}u)" for i in range(4))}));
  let a = ${"vec4f(given.first.xz, given.second.xz)" if INTERLEAVED else "given.first"};
  let b = ${"vec4f(given.first.yw, given.second.yw)" if INTERLEAVED else "given.second"};
  let c = a * turn.cosine - b * turn.sine;
  let d = b * turn.cosine + a * turn.sine;
#if INTERLEAVED
  let turned = Runs(given.col, given.last, vec4f(c.x, d.x, c.y, d.y), vec4f(c.z, d.z, c.w, d.w));
#else
  let turned = Runs(given.col, given.last, c, d);
#end

#if "out_cache" in OPERANDS
  let first_key = p.heads - 2u * p.kv_heads;
  if (head >= first_key) {
    let kv_head = (head - first_key) % p.kv_heads;
    let cached = at.out_cache + kv_head * p.out_cache_head + position * p.out_cache_token;
    if (position >= p.capacity) {
      out_faults_put(0u, 1u);
      out_faults_put(1u, position);
      out_faults_put(2u, p.capacity);
    } else if (head < first_key + p.kv_heads) {
      out_cache_write(cached, turned);
    } else {
      out_cache_write(cached + p.to_values, given);
    }
    return;
  }
#end
  out_write(at.out + head * p.out_head + token * p.out_token, turned);
}
