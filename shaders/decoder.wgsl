// The decoder of packed weights, through which every quantised kernel loads. linmat/core/formats.py has the layout.
// A line is a row of the weight. Its operands are "codes", "scales" and, with HIGH_BITS, "high_codes".
//
// LOW_BITS, HIGH_BITS  of a code, in each plane
// TABLE                whether codes stand for the levels that are packed into p.levels0 and so on
// SHIFT                None, "zeros" or "offsets"
// BINARY_GROUPS        whether p.group_size is 2^p.group_shift. A whole row counts as 2^31
// LEVEL_BYTES          whether the kernel takes its levels as bytes, and not as floats
#let BITS = LOW_BITS + HIGH_BITS
#let MIDDLE = 1 << (BITS - 1)
#let each_byte = lambda value: f"{value * 0x01010101:#x}u"

#if TABLE
// Floats, or bytes at the bottom of each word. So few entries all lie on different banks.
var<workgroup> table: array<u32, ${1 << BITS}>;
#end

// Each of a workgroup's threads, which are at least 64, calls this. A barrier must come before any decoding.
fn prepare_decoder(thread: u32) {
#if TABLE
  var word = p.levels0;
#for i in range(1, (1 << BITS) // 4)
  word = select(word, p.levels${i}, thread / 4u == ${i}u);
#end
  let level = bitcast<i32>(word << (24u - thread % 4u * 8u)) >> 24u;
  if (thread < ${1 << BITS}u) { table[thread] = ${"bitcast<u32>(level) & 255u" if LEVEL_BYTES else "bitcast<u32>(f32(level))"}; }
#end
}

// A quad of codes: the words that hold it, and how far up each of their bytes it lies.
struct Quad {
  low: u32,
  low_shift: u32,
  high: u32,
  high_shift: u32,
}

// The words of 32 codes.
struct Unit {
  low: array<vec4u, ${max(LOW_BITS // 4, 1)}>,
  high: vec2u,
}

fn unit_fetch(line: u32, index: u32) -> Unit {
  var unit: Unit;
  let low = p.codes_offset + line * p.codes_row + index * ${LOW_BITS}u;
#for i in range(max(LOW_BITS // 4, 1))
  unit.low[${i}] = codes_fetch(low + ${4 * i}u, 1u, ${min(LOW_BITS - 1, 3)}u);
#end
#for i in range(HIGH_BITS)
  unit.high[${i}] = high_codes_bits(p.high_codes_offset + line * p.high_codes_row + index * ${HIGH_BITS}u + ${i}u);
#end
  return unit;
}

// The expression for quad q of a Unit. It is written out, so that no shader indexes an array by a variable.
#let low_of = lambda unit, bit: f"{unit}.low[{bit // 32}][{bit // 8 % 4}], {bit % 8}u"
#let high_of = lambda unit, bit: f"{unit}.high[{bit // 8}], {bit % 8}u"
#let quad_of = lambda unit, q: f"Quad({low_of(unit, q * LOW_BITS)}, {high_of(unit, q * HIGH_BITS)})"

#if not OPERANDS["codes"].vector
// Any one quad of a line, as the low and high of a Quad with no shifts.
fn quad_fetch(line: u32, index: u32) -> vec2u {
  let low_bit = index * ${LOW_BITS}u;
  var words = vec2u(codes_bits(p.codes_offset + line * p.codes_row + low_bit / 8u) >> (low_bit % 8u), 0u);
#if HIGH_BITS
  let high_bit = index * ${HIGH_BITS}u;
  words.y = high_codes_bits(p.high_codes_offset + line * p.high_codes_row + high_bit / 8u) >> (high_bit % 8u);
#end
  return words;
}
#end

// The four codes, each at the bottom of a byte.
fn code_bytes(quad: Quad) -> u32 {
  let low = (quad.low >> quad.low_shift) & ${each_byte((1 << LOW_BITS) - 1)};
#if HIGH_BITS
  return low | (((quad.high >> quad.high_shift) & ${each_byte((1 << HIGH_BITS) - 1)}) << ${LOW_BITS}u);
#else
  return low;
#end
}

#if TABLE
fn look_up(quad: Quad) -> vec4u {
  let codes = (vec4u(code_bytes(quad)) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(${(1 << BITS) - 1}u);
  return vec4u(table[codes.x], table[codes.y], table[codes.z], table[codes.w]);
}
#end

// A level on an even grid comes at the top of its byte, which gives it its sign, and so counts 2^LEVEL_SHIFT times.
#let LEVEL_SHIFT = 0 if TABLE else 8 - BITS
#if LEVEL_BYTES
fn level_bytes(quad: Quad) -> u32 {
#if TABLE
  let placed = look_up(quad) << vec4u(0u, 8u, 16u, 24u);
  return placed.x | placed.y | placed.z | placed.w;
#elif HIGH_BITS
  return code_bytes(quad) << ${LEVEL_SHIFT}u;
#else
  return (quad.low << (${LEVEL_SHIFT}u - quad.low_shift)) & ${each_byte(256 - (1 << LEVEL_SHIFT))};
#end
}
#else
fn levels(quad: Quad) -> vec4f {
#if TABLE
  return bitcast<vec4f>(look_up(quad));
#else
  // Flipping its top bit adds MIDDLE to a level. Set into the mantissa of 2^23, it then needs no conversion.
#if HIGH_BITS
  let biased = code_bytes(quad) ^ ${each_byte(MIDDLE)};
  let shift = 0u;
#else
  let biased = quad.low ^ ${each_byte(sum(MIDDLE << field for field in range(0, 8, BITS)))};
  let shift = quad.low_shift;
#end
  let places = vec4u(0u, 8u, 0u, 8u) + shift;
  let fields = vec4u(biased, biased, biased >> 16u, biased >> 16u) & (vec4u(${(1 << BITS) - 1}u) << places);
  // That number is a parameter, because an instruction can mask and set in at once only if one of the two is no literal.
  let set_in = bitcast<vec4f>(fields | vec4u(bitcast<u32>(p.two_to_23)));
  let down = bitcast<vec4f>((127u - places) << vec4u(23u));
  return fma(set_in, down, -(down * 0x1p23f + ${MIDDLE}.0));
#end
}
#end

// The bits of one group's scale, and of its zero point or offset, in each of four lines.
struct Numbers {
  scales: vec4u,
  shifts: vec4u,
}

// A division takes some twenty instructions.
fn group_of(depth: u32) -> u32 {
  return ${"depth >> p.group_shift" if BINARY_GROUPS else "depth / p.group_size"};
}

fn numbers_fetch(lines: vec4u, group: u32) -> Numbers {
  let at = vec4u(p.scales_offset + group * ${2 if SHIFT else 1}u) + lines * p.scales_row;
  var numbers: Numbers;
#for j in range(4)
  numbers.scales[${j}] = scales_bits(at[${j}]);
#if SHIFT
  numbers.shifts[${j}] = scales_bits(at[${j}] + 1u);
#end
#end
  return numbers;
}

// `sums` plus those of x · weight within a group, from the sums of x · level and of x. With x = 1 these are weights.
fn add_group(sums: vec4f, numbers: Numbers, of_levels: vec4f, of_x: f32) -> vec4f {
  let scales = scales_decode(numbers.scales);
#if SHIFT == "zeros"
  // Levels are the codes less MIDDLE.
  return fma(of_levels + (${MIDDLE}.0 - scales_decode(numbers.shifts)) * of_x, scales, sums);
#elif SHIFT == "offsets"
  return fma(of_levels, scales, sums + (scales_decode(numbers.shifts) + ${MIDDLE}.0 * scales) * of_x);
#else
  return fma(of_levels, scales, sums);
#end
}

// The weights that levels stand for.
fn weights_of(numbers: Numbers, of_levels: vec4f) -> vec4f {
  return ${"add_group(vec4f(0.0), numbers, of_levels, 1.0)" if SHIFT else "of_levels * scales_decode(numbers.scales)"};
}
