// What the shaders of top_k share. "x" is what is left of each row, and "places", if it is there, has their indices.
#let FALLING = False
#include "rank.wgsl"

// An element's rank, and its position in the row.
alias Entry = vec2u;

fn beats(a: Entry, b: Entry) -> bool {
  return (a.x > b.x) | ((a.x == b.x) & (a.y < b.y));
}

fn fetch_at(row: Place, col: u32) -> vec4u {
  return x_fetch(row.x + min(col, p.length - 1u) * p.x_col, 0u, 0u);
}

// What lies past the end of a row has the lowest rank, and loses every tie by its position.
fn entry_of(bits: vec4u, col: u32) -> Entry {
  return Entry(select(0u, ranks_of(x_decode(bits)).x, col < p.length), col);
}

// Puts an element of x, and its index, at a position of the output.
fn keep(row: Place, col: u32, position: u32) {
  let index = ${"places_bits(row.places + col * p.places_col)" if "places" in OPERANDS else "p.first + col"};
  out_store(row.out + position * p.out_col, 0u, 0u, x_decode(fetch_at(row, col)));
  out_indices_put(row.out_indices + position * p.out_indices_col, index);
}
