// The transform by kron(base, Sylvester) in one pass, for a small BASE: the matrix of ±1.
//
// Each thread loads one vec4 from every run of its row, and mixes them by the base in registers.
#include "fwht_runs.wgsl"

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let group = group_index(id);
  if (group >= p.groups) { return; }
  // Rows past the end repeat this workgroup's first, and are never stored.
  let row = group * ${THREADS // PER_RUN}u + thread / ${PER_RUN}u;
  let at = locate(select(group * ${THREADS // PER_RUN}u, row, row < p.rows));
  let point = (thread % ${PER_RUN}u) * 4u;
#for j in range(ORDER)
  let bits${j} = ${SOURCE}_fetch(at.${SOURCE} + offset(point + ${j << RUN_BITS}u, p.${SOURCE}_run, p.${SOURCE}_point), p.${SOURCE}_point, 3u);
#end

  // The sum and the difference of each pair of runs serve every base row, which halves the additions.
#for j in range(0, ORDER, 2)
  let even${j} = within_vector(decode(at, point + ${j << RUN_BITS}u, bits${j}));
  let odd${j} = within_vector(decode(at, point + ${(j + 1) << RUN_BITS}u, bits${j + 1}));
  let sum${j} = even${j} + odd${j};
  let difference${j} = even${j} - odd${j};
#end
#for first in range(0, ORDER, CHUNK)
#if first
  workgroupBarrier();
#end
#for i, signs in enumerate(BASE[first : first + CHUNK])
#let terms = [("+ " if signs[j] > 0 else "- ") + ("sum" if signs[j] == signs[j + 1] else "difference") + str(j) for j in range(0, ORDER, 2)]
  tile[slot(${i * THREADS}u + thread)] = ${" ".join(terms).removeprefix("+ ")};
#end
  butterflies(group, thread, ${first * THREADS}u, ${min(CHUNK, ORDER - first) * THREADS}u);
#end
}
