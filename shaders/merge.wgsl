// Merges sorted lists of p.list elements, WAYS at a time, and keeps the first p.kept of each result. A thread takes one
// element, whose new position is its old one plus the number of elements in the other lists that go before it.
#include "common.wgsl"
#let FALLING = False
#include "rank.wgsl"

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let element = group_index(id) * ${THREADS}u + thread;
  if (element >= p.elements) { return; }
  let at = locate(element / p.length);
  let col = element % p.length;
  let own = col / p.list;
  let value = x_load(at.x + col * p.x_col, 0u, 0u);
  let rank = ranks_of(value).x;

  var position = col - own * p.list;
  let first = own - own % ${WAYS}u;
  for (var other = first; other < first + ${WAYS}u; other++) {
    if (other == own) { continue; }
    let start = min(other * p.list, p.length);
    var low = start;
    var high = min(start + p.list, p.length);
    while (low < high) {
      let middle = (low + high) / 2u;
      let theirs = ranks_of(x_load(at.x + middle * p.x_col, 0u, 0u)).x;
      // Of equal elements, those of the earlier list go first.
      if (theirs > rank || (theirs == rank && other < own)) { low = middle + 1u; } else { high = middle; }
    }
    position += low - start;
  }

  if (position >= p.kept) { return; }
  let to = own / ${WAYS}u * p.kept + position;
  out_store(at.out + to * p.out_col, 0u, 0u, value);
  out_indices_put(at.out_indices + to * p.out_indices_col, places_bits(at.places + col * p.places_col));
}
