// A piece of a packed weight as the tensor cores' operand of 16 lines: its levels, exactly, as bytes or halves.
// gemm_quantized_tensor.cu explains the constants.
#pragma once
#include "decoder.cuh"

constexpr int X_BYTES = sizeof(OPERAND), TURNS = PIECE * X_BYTES / 32;  // An instruction takes 32 bytes of a line.

// For each instruction, the first word of this lane's two lines, and then the second.
using Levels = u32[TURNS][4];

#if INTEGERS
using Dot = int;
constexpr float UNSCALE = 1.0f / (1 << LEVEL_SHIFT);
// Added to the bits of 1.5 · 2^23, a piece's sum needs no conversion, which would run at a quarter of the rate.
constexpr Dot NOTHING = UNBROKEN ? 0 : 0x4b400000;
INLINE float value_of(Dot dot) { return __int_as_float(dot) - 12582912.0f; }
INLINE u32 ones() { return EACH_BYTE << LEVEL_SHIFT; }
INLINE u32 levels_of(const Decoder<true>& decoder, const Unit& unit, int word) {
  // Words that are used as they were loaded would be moved into place again for every instruction.
  return decoder.level_bytes(unit, word) ^ (BITS == 8 ? decoder.zero : 0);
}
#define MMA "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
#define WGMMA "k32.s32.s8.s8"
#define WGMMA_TAIL ""
#define DOT "+r"
#else
using Dot = float;
constexpr float UNSCALE = 1 << -Halves<OPERAND>::STEP;
constexpr Dot NOTHING = 0;
INLINE float value_of(Dot dot) { return dot; }
INLINE u32 ones() { return Halves<OPERAND>::powers(Halves<OPERAND>::STEP); }
INLINE u32 levels_of(const Decoder<true>& decoder, const Unit& unit, int word) {
  return decoder.level_halves<OPERAND>(unit, word / 2, word % 2);
}
#define MMA "mma.sync.aligned.m16n8k16.row.col.f32." HALF_NAME "." HALF_NAME ".f32"
#define WGMMA "k16.f32." HALF_NAME "." HALF_NAME
#define WGMMA_TAIL ", 1, 1, 0"
#define DOT "+f"
#endif

// A lane gets the sums of columns lane / 4 and 8 after it, for lines 2 × (lane % 4) and the next.
INLINE void multiply(Dot (&d)[4], const u32 (&levels)[4], const u32* x) {
  asm(MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : DOT(d[0]), DOT(d[1]), DOT(d[2]), DOT(d[3])
      : "r"(levels[0]), "r"(levels[1]), "r"(levels[2]), "r"(levels[3]), "r"(x[0]), "r"(x[1]));
}

// A sum does not care in which order it meets k, so each of a line's four lanes takes one `part`, a quarter of the
// piece, of the weight and of x. `side` is which of the lane's two lines this is.
INLINE void decode_part(const Decoder<true>& decoder, const char* low, const char* high, u32 part, int side, Levels& levels) {
  const Unit unit = read_quads<PIECE / 16>(low, high, part * (PIECE / 16));
#pragma unroll
  for (int word = 0; word < 2 * TURNS; word++) levels[word / 2][word % 2 * 2 + side] = levels_of(decoder, unit, word);
}

// A warpgroup reads x in order, so the four lanes take the words of levels in turn.
INLINE void decode_in_order(const Decoder<true>& decoder, const char* low, const char* high, u32 piece, int side, Levels& levels) {
  const u32 lane = threadIdx.x % 4, first = piece * (PIECE / 4), pairs = lane % 2 ? 0x7632 : 0x5410;
#pragma unroll
  for (int turn = 0; turn < TURNS; turn++) {
    Unit mine;
    int quad = 0;
    if constexpr (INTEGERS) {
#pragma unroll
      for (int word = 0; word < 2; word++)
        levels[turn][2 * word + side] = decoder.level_bytes(read_quads<1>(low, high, first + 8 * turn + 4 * word + lane), 0);
      continue;
    } else if constexpr (BITS == 4 && PIECE >= 32) {
      // The lane's codes of two turns fill one word, which is decoded as a whole.
      const Unit unit = read_quads<8>(low, high, first + turn / 2 * 8);
      const u32 even = permute(unit.low[0], unit.low[1], pairs), odd = permute(unit.low[2], unit.low[3], pairs);
      mine.low[0] = even >> lane / 2 * 4 & 0x0f0f0f0f | odd << 4 - lane / 2 * 4 & 0xf0f0f0f0;
      quad = turn % 2;
    } else {
      const Unit lower = read_quads<1>(low, high, first + 4 * turn + lane / 2);
      const Unit upper = read_quads<1>(low, high, first + 4 * turn + lane / 2 + 2);
      mine.low[0] = permute(lower.low[0], upper.low[0], pairs), mine.high[0] = permute(lower.high[0], upper.high[0], pairs);
    }
#pragma unroll
    for (int word = 0; word < 2; word++) levels[turn][2 * word + side] = levels_of(decoder, mine, 2 * quad + word);
  }
}

// With PAIRS, a byte of 4-bit codes is decoded by one lookup, where the registers' table takes five instructions.
// Each lane has a copy of its own, on one bank.
constexpr int PAIRS_BYTES = PAIRS ? 256 * 32 * 4 : 0;

template <int THREADS>
INLINE void fill_pairs(const Decoder<true>& decoder, uint4* table) {
  for (u32 index = threadIdx.x; index < PAIRS_BYTES / 16; index += THREADS) {
    const u32 byte = index / 8, pair = levels_of(decoder, Unit{{byte & 15 | byte >> 4 << 8}}, 0);
    table[index] = {pair, pair, pair, pair};
  }
}

// `decode_part` by that table. A byte's two codes lie four depths apart, and `pair_up` brings x into the same order.
INLINE void look_up_part(const uint4* table, const char* low, u32 part, int side, Levels& levels) {
  const Unit unit = read_quads<PIECE / 16>(low, low, part * (PIECE / 16));
#pragma unroll
  for (int word = 0; word < 2 * TURNS; word++) {
    // One dot product picks the byte, multiplies it by the 128 bytes of an entry, and adds the lane's place.
    const u32 offset = __dp4a(unit.low[word / 4], 128u << word % 4 * 8, threadIdx.x % 32 * 4);
    levels[word / 2][word % 2 * 2 + side] = *(const u32*)((const char*)table + offset);
  }
}

INLINE void pair_up(Pack<u32, 2 * TURNS>& x) {
  const auto given = x;
#pragma unroll
  for (int word = 0; word < 2 * TURNS; word++) {
    const int first = word / 4 * 4 + word % 4 / 2;
    x.at[word] = permute(given.at[first], given.at[first + 2], word % 2 ? 0x7632 : 0x5410);
  }
}
