// Ranks: unsigned integers in the order of the elements of x. NaN is above all numbers, and the two zeros are one.
// They come from the bits, because a compiler may assume that no float is infinite or NaN.
//
// FALLING  whether the order of the numbers is reversed. NaN stays on top

#if "float" in OPERANDS["x"].dtype
fn ranks_of(x: vec4f) -> vec4u {
  let bits = bitcast<vec4u>(x);
  let size = bits & vec4u(0x7fffffffu);
  let middle = vec4u(0x80000000u);
  let ranks = select(middle + size, middle - size, bits ${"<" if FALLING else ">="} middle);
  return select(ranks, vec4u(0xffffffffu), size > vec4u(0x7f800000u));
}

fn from_ranks(ranks: vec4u) -> vec4f {
  let middle = vec4u(0x80000000u);
  let size = max(ranks, middle) - min(ranks, middle);
  return bitcast<vec4f>(select(size, size | middle, ranks ${">" if FALLING else "<"} middle));
}
#else
#let flipped = "vec4u(0x7fffffffu)" if FALLING else "vec4u(0x80000000u)"
fn ranks_of(x: vec4i) -> vec4u {
  return bitcast<vec4u>(x) ^ ${flipped};
}

fn from_ranks(ranks: vec4u) -> vec4i {
  return bitcast<vec4i>(ranks ^ ${flipped});
}
#end
