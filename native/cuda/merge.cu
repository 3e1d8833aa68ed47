// Merges sorted lists of p.beta elements, WAYS at a time, and keeps the first p.alpha of each result. A thread takes one
// element, whose new position is its old one plus the number of elements in the other lists that go before it.
#include "entry.cuh"

KERNEL(THREADS, 1) {
  i64 flat = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (flat >= p.count) return;
  const i64 col = split(flat, p.depth), list = p.beta, kept = p.alpha;
  const Place row = locate(p, flat, COL);
  const auto entry_at = [&](u32 at) { return entry_of(p, fetch_at(p, row, at), at); };
  const Entry entry = entry_at(col);

  i64 own = col;
  i64 position = split(own, list);
  const i64 first = own - own % WAYS;
  for (i64 other = first; other < first + WAYS; other++) {
    if (other == own) continue;
    const u32 start = min(other * list, p.depth);
    u32 low = start, high = min(start + list, p.depth);
    while (low < high) {
      const u32 middle = (low + high) / 2;
      if (beats(entry_at(middle), entry)) low = middle + 1;
      else high = middle;
    }
    position += low - start;
  }
  if (position < kept) keep(p, row, col, own / WAYS * kept + position);
}
