// int32 arithmetic with NumPy's answers. It works on unsigned values, since drivers differ on dividing negative ones.

fn unsigned_size(x: i32) -> u32 {
  return select(u32(x), 0u - u32(x), x < 0);
}

// Rounds down. Division by zero gives 0, and the lowest int32 by -1 wraps to itself.
fn integer_quotient(x: i32, y: i32) -> i32 {
  let divisor = max(unsigned_size(y), 1u);
  let opposite = (x ^ y) < 0;
  // Rounding a negative quotient down rounds its size up. The sum stays below 2^32.
  let size = (unsigned_size(x) + select(0u, divisor - 1u, opposite)) / divisor;
  return select(i32(select(size, 0u - size, opposite)), 0, y == 0);
}

fn integer_remainder(x: i32, y: i32) -> i32 {
  return select(i32(u32(x) - u32(integer_quotient(x, y)) * u32(y)), 0, y == 0);
}

// A negative power is the whole part of the true one, which is 0 unless x is 1 or -1.
fn integer_power(x: i32, y: i32) -> i32 {
  if (y < 0 && unsigned_size(x) != 1u) { return 0; }
  var result = 1u;
  var square = u32(x);
  for (var rest = unsigned_size(y); rest != 0u; rest >>= 1u) {
    result *= select(1u, square, (rest & 1u) != 0u);
    square *= square;
  }
  return i32(result);
}
