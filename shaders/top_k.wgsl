// The p.kept largest elements of each span of a row, in order. A workgroup holds TILE entries: one span, or several
// short ones. A bitonic network sorts them into lists of p.list, and then merges pairs of lists and drops the worse
// half, until each span has one list. Both p.span and p.list are powers of two.
//
// "places", if it is there, has the index that each element of x stands for.
#include "common.wgsl"
#let FALLING = False
#include "rank.wgsl"

// An element's rank, and its position in the row.
var<workgroup> entries: array<vec2u, ${TILE}>;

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
    if (b.x > a.x || (b.x == a.x && b.y < a.y)) {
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
  let bits${i} = x_fetch(span.at.x + min(col${i}, p.length - 1u) * p.x_col, 0u, 0u);
#end
  // What lies past the end of a row has the lowest rank, and loses every tie by its position.
#for i in range(TILE // THREADS)
  entries[slot${i}] = vec2u(select(0u, ranks_of(x_decode(bits${i})).x, col${i} < p.length), col${i});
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
    let at = span.at;
    let to = span.number * p.kept + place;
    let index = ${"places_bits(at.places + col * p.places_col)" if "places" in OPERANDS else "p.first + col"};
    out_store(at.out + to * p.out_col, 0u, 0u, x_load(at.x + col * p.x_col, 0u, 0u));
    out_indices_put(at.out_indices + to * p.out_indices_col, index);
  }
}
