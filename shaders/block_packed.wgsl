// What block.wgsl is to floats, for a b that is a packed weight. In place of an address, `start` is the first depth.
//
// A block's bits are the low words of its four lines, their high words, and then their Numbers.
#include "decoder.wgsl"

fn b_fetch_whole(start: u32, line: u32, k: u32, end: u32) -> array<vec4u, 4> {
  let lines = min(line + vec4u(0u, 1u, 2u, 3u), vec4u(p.n - 1u));
#for j in range(4)
  let words${j} = quad_fetch(lines[${j}], (start + k) / 4u);
#end
  let numbers = numbers_fetch(lines, group_of(start + k));
  let low = vec4u(words0.x, words1.x, words2.x, words3.x);
  let high = vec4u(words0.y, words1.y, words2.y, words3.y);
  return array<vec4u, 4>(low, high, numbers.scales, numbers.shifts);
}

fn b_decode_whole(bits: array<vec4u, 4>, k: u32, end: u32) -> mat4x4f {
  let by_depth = transpose(mat4x4f(
#for j in range(4)
    levels(Quad(bits[0][${j}], 0u, bits[1][${j}], 0u)),
#end
  ));
  return mat4x4f(
#for d in range(4)
    add_group(vec4f(0.0), Numbers(bits[2], bits[3]), by_depth[${d}], 1.0),
#end
  );
}

fn b_fetch_edge(start: u32, line: u32, k: u32, end: u32) -> array<vec4u, 4> {
  return b_fetch_whole(start, line, min(k, (end - 1u) & ~3u), end);
}

fn b_decode_edge(bits: array<vec4u, 4>, k: u32, end: u32) -> mat4x4f {
  let block = b_decode_whole(bits, k, end);
  return mat4x4f(
#for d in range(4)
    select(vec4f(0.0), block[${d}], k + ${d}u < end),
#end
  );
}
