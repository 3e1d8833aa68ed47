// The transform by kron(base, Sylvester) in one pass, for a BASE, the matrix of ±1, whose sums the registers hold.
//
// Each thread loads WIDTH neighbours from every run of its row, and mixes them by the base. Four runs have eight signed
// sums, up to their sign, and those serve every row of the base.
//
// AHEAD  the runs that are on their way while one is mixed
#include "fwht_runs.wgsl"
#let SPAN = 4 * PER_RUN // WIDTH
#let PART = {4: "", 2: ".xy", 1: ".x"}[WIDTH]

fn fetch(at: Place, first: u32, run: u32) -> vec4u {
  let start = ${SOURCE}_at(at, first);
#if WIDTH == 4 or not OPERANDS[SOURCE].vector
  return ${SOURCE}_fetch(start + run * p.${SOURCE}_run, p.${SOURCE}_${ALONG}, ${WIDTH - 1}u);
#else
  let vector = (start >> 2u) + run * u32(i32(p.${SOURCE}_run) >> 2u);
#if OPERANDS[SOURCE].dtype == "float32"
  return vec4u(${SOURCE}_data[vector][first & 3u], ${SOURCE}_data[vector][(first & 2u) + 1u], 0u, 0u);
#else
  return vec4u(${SOURCE}_data[vector][(first >> 1u) & 1u] >> (16u * (first & 1u)), 0u, 0u, 0u);
#end
#end
}

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let group = group_index(id);
  if (group >= p.groups) { return; }
  // Rows past the end repeat the last, and are never stored.
  let at = locate(min(group * ${THREADS // SPAN}u + thread / ${SPAN}u, p.rows - 1u));
  let first = (thread % ${SPAN}u) * ${WIDTH}u;
#for j in range(min(AHEAD, ORDER))
  let bits${j} = fetch(at, first, ${j}u);
#end

#for g in range(0, ORDER, 4)
#for j in range(g, g + 4)
  let x${j} = decode(at, first + ${j << RUN_BITS}u, bits${j}, ${WIDTH - 1}u)${PART};
#if j + AHEAD < ORDER
  let bits${j + AHEAD} = fetch(at, first, ${j + AHEAD}u);
#end
#end
#for minus in range(8)
#let second, third, fourth = ("+-"[minus >> bit & 1] for bit in range(3))
  let sum${g}_${minus} = (x${g} ${second} x${g + 1}) ${third} (x${g + 2} ${"+-"[third != fourth]} x${g + 3});
#end
#for i, signs in enumerate(BASE)
#let term = f"sum{g}_{sum((signs[g + 1 + bit] != signs[g]) << bit for bit in range(3))}"
  let y${i}_${g} = ${f"y{i}_{g - 4}" if g else ""} ${"-" if signs[g] < 0 else "+" * bool(g)} ${term};
#end
#end

#for start in range(0, ORDER, CHUNK)
#if start
  workgroupBarrier();
#end
#for i in range(min(CHUNK, ORDER - start))
  tile[slot(${i * LANES}u + thread / ${4 // WIDTH}u)]${f"[thread % {4 // WIDTH}u]" * (WIDTH < 4)} = y${start + i}_${ORDER - 4};
#end
  butterflies(group, thread, ${start * LANES}u, ${min(CHUNK, ORDER - start) * LANES}u);
#end
}
