// The p.kept largest elements of each span of a row, in order. A workgroup holds TILE entries: one span, or several
// short ones. A bitonic network sorts them into lists of p.list, and then merges pairs of lists and drops the worse
// half, until each span has one list. Both p.span and p.list are powers of two.
#include "common.wgsl"
#include "entry.wgsl"

var<workgroup> entries: array<Entry, ${TILE}>;

// One step of the network. Live entries are numbered without the gaps that dropped lists have left between them:
// `spread` lists' worth of room holds one. Each entry whose number has `bit` clear meets the one at its number ^ `flip`.
fn exchange(thread: u32, pairs: u32, spread: u32, bit: u32, flip: u32) {
  for (var pair = thread; pair < pairs; pair += ${THREADS}u) {
    let number = 2u * pair - (pair & (bit - 1u));
    let numbers = vec2u(number, number ^ flip);
    let within = numbers & vec2u(p.list - 1u);
    let slots = (numbers - within) * spread + within;
    let a = entries[slots.x];
    let b = entries[slots.y];
    if (beats(b, a)) {
      entries[slots.x] = b;
      entries[slots.y] = a;
    }
  }
  workgroupBarrier();
}

struct Span {
  at: Place,
  number: u32,
  start: u32,
}

fn span_of(flat: u32) -> Span {
  let row = flat / p.spans_per_row;
  let number = flat - row * p.spans_per_row;
  return Span(locate(row), number, number * p.span);
}

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let span_bits = countTrailingZeros(p.span);
  let first = min(group_index(id) * (${TILE}u >> span_bits), p.spans);
  let spans = min(${TILE}u >> span_bits, p.spans - first);
  if (spans == 0u) { return; }

  // All loads are started before any is used.
  var span = span_of(first);
#for i in range(TILE // THREADS)
  let slot${i} = thread + ${i * THREADS}u;
  if (spans > 1u) { span = span_of(first + min(slot${i} >> span_bits, spans - 1u)); }
  let col${i} = span.start + (slot${i} & (p.span - 1u));
  let bits${i} = fetch_at(span.at, col${i});
#end
#for i in range(TILE // THREADS)
  entries[slot${i}] = entry_of(bits${i}, col${i});
#end
  workgroupBarrier();

  var pairs = spans * p.span / 2u;
  var spread = 1u;
  for (var size = 1u; size < p.span; size *= 2u) {
    // Against the other list reversed, the better of each pair are the better half of both, as a bitonic sequence.
    let sorted = min(size, p.list);
    exchange(thread, pairs, spread, sorted, 2u * sorted - 1u);
    if (size >= p.list) {
      spread *= 2u;
      pairs /= 2u;
    }
    for (var bit = sorted / 2u; bit > 0u; bit /= 2u) { exchange(thread, pairs, spread, bit, bit); }
  }

  for (var i = thread; i < spans * p.kept; i += ${THREADS}u) {
    let which = i / p.kept;
    let place = i - which * p.kept;
    let col = entries[which * p.span + place].y;
    if (col >= p.length) { continue; }
    span = span_of(first + which);
    keep(span.at, col, span.number * p.kept + place);
  }
}
