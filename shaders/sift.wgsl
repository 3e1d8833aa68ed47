// The p.kept largest elements of each tile of a row, in order, where those are few. Each thread holds EACH elements.
//
// The p.kept-th best of the threads' own best is a bar that all of the wanted elements reach. Only p.kept threads have
// any that do, and as a rule about one each. Those few find their positions by counting the ones that beat them.
//
// MOST  the largest p.kept
#include "common.wgsl"
#include "entry.wgsl"

var<workgroup> bests: array<Entry, ${THREADS}>;
var<workgroup> bar: Entry;
var<workgroup> finalists: array<Entry, ${MOST * EACH}>;
var<workgroup> count: atomic<u32>;

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let tile = group_index(id);
  if (tile >= p.groups) { return; }
  let number = tile % p.tiles_per_row;
  let at = locate(tile / p.tiles_per_row);

  // All loads are started before any is used.
#for i in range(EACH)
  let col${i} = number * ${THREADS * EACH}u + ${i * THREADS}u + thread;
  let bits${i} = fetch_at(at, col${i});
#end
  var best = entry_of(bits0, col0);
#for i in range(EACH)
  let entry${i} = entry_of(bits${i}, col${i});
  best = select(best, entry${i}, entry${i}.x > best.x);
#end
  bests[thread] = best;
  workgroupBarrier();

  var better = 0u;
  for (var other = 0u; other < ${THREADS}u; other += 4u) {
    better += ${" + ".join(f"u32(beats(bests[other + {i}u], best))" for i in range(4))};
  }
  // Workgroup memory should start as zeros, but under native wgpu it does not.
  if (better == p.kept - 1u) {
    bar = best;
    atomicStore(&count, 0u);
  }
  workgroupBarrier();

  // No two entries are equal, so the order in which they get their slots has no effect on the result.
  if (better < p.kept) {
#for i in range(EACH)
    if (!beats(bar, entry${i})) { finalists[atomicAdd(&count, 1u)] = entry${i}; }
#end
  }
  workgroupBarrier();

  let total = atomicLoad(&count);
  for (var i = thread; i < total; i += ${THREADS}u) {
    let entry = finalists[i];
    var position = 0u;
    for (var other = 0u; other < total; other++) { position += u32(beats(finalists[other], entry)); }
    if (position < p.kept && entry.y < p.length) { keep(at, entry.y, number * p.kept + position); }
  }
}
