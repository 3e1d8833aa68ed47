// The transform by kron(base, Sylvester) in one pass, for a base of any order.
//
// A GROUP of runs has 2^GROUP signed sums, and every row of the base needs one of them. The workgroup tabulates the sums
// of a few groups at a time, so that one read and one addition do the work of GROUP multiplications.
// Threads form slices of LANES. A slice makes CHUNK entries of the table, and keeps EACH of the mixed runs in registers.
//
// codes  for each group and slice, a byte for each of the slice's rows of the base: a bit is set for each -1
#include "fwht_runs.wgsl"
#let SLICES, LOW = THREADS // LANES, CHUNK.bit_length() - 1
#let MAKERS = 1 << (GROUP - LOW)
#let TOGETHER, WORDS = SLICES // MAKERS, -(-EACH // 16)

fn fetch(at: Place, point: u32, run: u32) -> vec4u {
  let index = point + (min(run, ${ORDER - 1}u) << ${RUN_BITS}u);
  return ${SOURCE}_fetch(${SOURCE}_at(at, index), p.${SOURCE}_${ALONG}, 3u);
}

// Runs past the base's order are zeros.
fn term(at: Place, point: u32, run: u32, bits: vec4u) -> vec4f {
  return select(vec4f(0.0), decode(at, point + (min(run, ${ORDER - 1}u) << ${RUN_BITS}u), bits, 3u), run < ${ORDER}u);
}

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let group = group_index(id);
  if (group >= p.groups) { return; }
  let lane = thread % ${LANES}u;
  let slice = thread / ${LANES}u;
  // Rows past the end repeat the last, and are never stored.
  let at = locate(min(group * ${LANES // PER_RUN}u + lane / ${PER_RUN}u, p.rows - 1u));
  let point = (lane % ${PER_RUN}u) * 4u;

  var run = slice / ${MAKERS}u * ${GROUP}u;
#for j in range(GROUP)
  var bits${j} = fetch(at, point, run + ${j}u);
#end
#for i in range(EACH)
  var sum${i} = vec4f(0.0);
#end
  for (var stage = 0u; stage < ${-(-ORDER // (GROUP * TOGETHER))}u; stage++) {
    // The slice's number gives the signs of the later runs, and its entries have every choice for the first ones.
    var entry0 = vec4f(0.0);
#for j in range(LOW, GROUP)
    entry0 += term(at, point, run + ${j}u, bits${j}) * select(1.0, -1.0, (slice & ${1 << (j - LOW)}u) != 0u);
#end
#for j in range(LOW)
    let term${j} = term(at, point, run + ${j}u, bits${j});
#for i in range(1 << j)
    var entry${i + (1 << j)} = entry${i} - term${j};
    entry${i} += term${j};
#end
#end
#for i in range(CHUNK)
    tile[(slice * ${CHUNK}u + ${i}u) * ${LANES}u + lane] = entry${i};
#end
    run += ${GROUP * TOGETHER}u;
#for j in range(GROUP)
    bits${j} = fetch(at, point, run + ${j}u);
#end
    workgroupBarrier();
    for (var table = 0u; table < ${TOGETHER}u; table++) {
      let first = table * ${LANES << GROUP}u + lane;
#for w in range(WORDS)
      let codes${w} = codes_data[((stage * ${TOGETHER}u + table) * ${SLICES}u + slice) * ${WORDS}u + ${w}u];
#end
#for i in range(EACH)
      sum${i} += tile[first + ((codes${i // 16}[${i // 4 % 4}] >> ${i % 4 * 8}u) & 255u) * ${LANES}u];
#end
    }
    workgroupBarrier();
  }

#for first in range(0, EACH, CHUNK)
#if first
  workgroupBarrier();
#end
#for i in range(min(CHUNK, EACH - first))
  tile[slot(${i * THREADS}u + thread)] = sum${first + i};
#end
  butterflies(group, thread, ${first * THREADS}u, ${min(CHUNK, EACH - first) * THREADS}u);
#end
}
