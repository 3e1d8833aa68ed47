// The p.alpha largest elements of each of p.count spans, in order, from rows of p.depth. A block holds TILE entries: one
// span, or several short ones. A bitonic network sorts them into lists, and then merges pairs of lists and drops the
// worse half, until each span has one list. The low bytes of p.code are the logarithms of a span and of a list.
#include "entry.cuh"

KERNEL(THREADS, 1) {
  __shared__ Entry entries[TILE];
  const int span_bits = p.code & 0xff, span = 1 << span_bits, list = 1 << (p.code >> 8), kept = p.alpha;
  const i64 first = i64(blockIdx.x) * (TILE >> span_bits), spans_per_row = (p.depth + span - 1) >> span_bits;
  const int spans = min(i64(TILE >> span_bits), p.count - first);

  Place row;
  i64 number;
  const auto go_to = [&](int which) {
    i64 flat = first + which;
    number = split(flat, spans_per_row);
    row = locate(p, flat, COL);
  };

  // All loads are started before any is used.
  IN loaded[TILE / THREADS];
  u32 cols[TILE / THREADS];
  go_to(0);
#pragma unroll
  for (int i = 0; i < TILE / THREADS; i++) {
    const int slot = threadIdx.x + i * THREADS;
    if (spans > 1) go_to(min(slot >> span_bits, spans - 1));
    cols[i] = number * span + (slot & (span - 1));
    loaded[i] = fetch_at(p, row, cols[i]);
  }
#pragma unroll
  for (int i = 0; i < TILE / THREADS; i++) entries[threadIdx.x + i * THREADS] = entry_of(p, loaded[i], cols[i]);
  __syncthreads();

  // One step of the network. Live entries are numbered without the gaps that dropped lists have left between them:
  // `spread` lists' worth of room holds one. Each entry whose number has `bit` clear meets the one at its number ^ `flip`.
  int pairs = spans * span / 2, spread = 1;
  const auto slot_of = [&](int live) { return (live & -list) * spread + (live & (list - 1)); };
  const auto exchange = [&](int bit, int flip) {
#pragma unroll 1
    for (int pair = threadIdx.x; pair < pairs; pair += THREADS) {
      const int live = 2 * pair - (pair & (bit - 1));
      const int low = slot_of(live), high = slot_of(live ^ flip);
      const Entry a = entries[low], b = entries[high];
      if (beats(b, a)) entries[low] = b, entries[high] = a;
    }
    __syncthreads();
  };
  for (int size = 1; size < span; size *= 2) {
    // Against the other list reversed, the better of each pair are the better half of both, as a bitonic sequence.
    const int sorted = min(size, list);
    exchange(sorted, 2 * sorted - 1);
    if (size >= list) spread *= 2, pairs /= 2;
    for (int bit = sorted / 2; bit > 0; bit /= 2) exchange(bit, bit);
  }

  for (int i = threadIdx.x; i < spans * kept; i += THREADS) {
    const int which = i / kept, position = i - which * kept;
    const u32 col = entries[which * span + position].col;
    if (col >= p.depth) continue;
    if (spans > 1) go_to(which);
    keep(p, row, col, number * kept + position);
  }
}
