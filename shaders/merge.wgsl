// Merges sorted lists of p.list elements, WAYS at a time, and keeps the first p.kept of each result. A thread takes one
// element, whose new position is its old one plus the number of elements in the other lists that go before it.
#include "common.wgsl"
#include "entry.wgsl"

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let element = group_index(id) * ${THREADS}u + thread;
  if (element >= p.elements) { return; }
  let at = locate(element / p.length);
  let col = element % p.length;
  let own = col / p.list;
  let entry = entry_of(fetch_at(at, col), col);

  var position = col - own * p.list;
  let first = own - own % ${WAYS}u;
  for (var other = first; other < first + ${WAYS}u; other++) {
    if (other == own) { continue; }
    let start = min(other * p.list, p.length);
    var low = start;
    var high = min(start + p.list, p.length);
    while (low < high) {
      let middle = (low + high) / 2u;
      if (beats(entry_of(fetch_at(at, middle), middle), entry)) { low = middle + 1u; } else { high = middle; }
    }
    position += low - start;
  }

  if (position < p.kept) { keep(at, col, own / ${WAYS}u * p.kept + position); }
}
