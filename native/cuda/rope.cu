// The rotary embedding. Each thread turns one pair. If CACHED, x has p.code more heads of keys and as many of values,
// which go to the row of the cache that their position names. The cache has p.depth rows.
#include "common.cuh"

constexpr int X = FIRST, POSITIONS = SECOND, KEYS = THIRD, VALUES = FOURTH, TURNS = FIFTH, FAULTS = SIXTH;
constexpr int HEAD = AXES - 3, TOKEN = AXES - 2, COL = AXES - 1;

KERNEL(THREADS, 1) {
  i64 flat = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (flat >= p.count) return;
  const i64 pairs = p.size[COL] / 2, heads = p.size[HEAD];
  const i64 pair = split(flat, pairs), token = split(flat, p.size[TOKEN]), head = split(flat, heads + 2 * p.code);
  const Place place = locate(p, flat, HEAD);
  const i64 cols[] = {INTERLEAVED ? 2 * pair : pair, INTERLEAVED ? 2 * pair + 1 : pairs + pair};
  const auto index = [&](int role, i64 head, i64 token, i64 col) {
    const i64* step = p.operand[role].step;
    return place.at[role] + head * step[HEAD] + token * step[TOKEN] + col * step[COL];
  };
  const auto write = [&](int role, i64 head, i64 token, REAL first, REAL second) {
    with_pointer<REAL>(p, role, [&](auto* data) {
      narrow(data[index(role, head, token, cols[0])], first);
      narrow(data[index(role, head, token, cols[1])], second);
    });
  };

  const i64 position = ((const int*)p.data[POSITIONS])[index(POSITIONS, head, token, 0)];
  const unsigned long long turns = ((const unsigned long long*)p.data[TURNS])[pair];
  const REAL a = load<REAL>(p, X, index(X, head, token, cols[0])), b = load<REAL>(p, X, index(X, head, token, cols[1]));
  // The product overflows by whole turns, so no position loses any accuracy.
  const REAL half_turns = REAL(i64(turns * position)) * REAL(0x1p-63);
  REAL sine, cosine;
  if constexpr (sizeof(REAL) == 4) sincospif(half_turns, (float*)&sine, (float*)&cosine);
  else sincospi(half_turns, (double*)&sine, (double*)&cosine);
  const REAL c = a * cosine - b * sine, d = b * cosine + a * sine;

  if (!CACHED || head < heads) {
    write(OUT, head, token, c, d);
  } else if (position < 0 || position >= p.depth) {
    int* note = (int*)p.data[FAULTS];
    note[0] = 1, note[1] = position, note[2] = p.depth;
  } else if (head < heads + p.code) {
    write(KEYS, head - heads, position, c, d);
  } else {
    write(VALUES, head - heads - p.code, position, a, b);
  }
}
