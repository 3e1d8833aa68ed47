// Reads 4×4 blocks of the product's operand `name`, "a" or "b": four depths (k) of four lines (rows of a, columns of b).
//
// ALONG_K  for each operand, whether its runs of four go along k or across the lines
// B_GAP    how far apart the four lines of b are
//
// Addresses are clamped to the operand. Lines past its edge hold copies, which only reach results that are never
// stored. Depths past `end` would reach every result, so they become zeros. That takes time, and only the "edge"
// functions do it: the "whole" ones are for blocks that lie before `end`.
#let lines = "p.m" if name == "a" else "p.n"
#let line_step = "p.a_row" if name == "a" else "p.b_col"
#let k_step = "p.a_col" if name == "a" else "p.b_row"
#let gap = B_GAP if name == "b" else 1

#for kind in ("whole", "edge")
#let edge = kind == "edge"
fn ${name}_fetch_${kind}(base: u32, line: u32, k: u32, end: u32) -> array<vec4u, 4> {
#if ALONG_K[name]
  let start = ${"min(k, (end - 1u) & ~3u)" if edge else "k"};
  let at = vec4u(base) + min(line + vec4u(0u, 1u, 2u, 3u) * ${gap}u, vec4u(${lines} - 1u)) * ${line_step};
  let ahead = start * ${k_step};
  let step = ${k_step};
  let last = ${"end - 1u - start" if edge else "3u"};
#else
  let start = min(line, (${lines} - 1u)${" & ~3u" * (gap == 1)});
  let depths = ${"min(k + vec4u(0u, 1u, 2u, 3u), vec4u(end - 1u))" if edge else "vec4u(0u, 1u, 2u, 3u)"};
  let at = vec4u(base + start * ${line_step}) + depths * ${k_step};
  let ahead = ${"0u" if edge else f"k * {k_step}"};
  let step = ${gap}u * ${line_step};
  let last = (${lines} - 1u - start) / ${gap}u;
#end
  return array<vec4u, 4>(
#for j in range(4)
    ${name}_fetch(at[${j}] + ahead, step, last),
#end
  );
}

// Column j of the result holds the four lines at depth k + j.
fn ${name}_decode_${kind}(bits: array<vec4u, 4>, k: u32, end: u32) -> mat4x4f {
  let runs = mat4x4f(${name}_decode(bits[0]), ${name}_decode(bits[1]), ${name}_decode(bits[2]), ${name}_decode(bits[3]));
  let block = ${"transpose(runs)" if ALONG_K[name] else "runs"};
#if edge
  return mat4x4f(
#for j in range(4)
    select(vec4f(0.0), block[${j}], k + ${j}u < end),
#end
  );
#else
  return block;
#end
}
#end
