// The decoder of packed weights, through which every quantised kernel loads. linmat/core/formats.py has the layout.
//
// LOW_BITS, HIGH_BITS  of a code, in each plane
// LEVELS               the format's table, four bytes to a word. With none, HAS_TABLE is 0
// SHIFT                NO_SHIFT, ZEROS or OFFSETS
// SCALE_TYPE           of the numbers of a group
#pragma once
#include "common.cuh"

constexpr int LOW_CODES = SECOND, SCALES = FIFTH, HIGH_CODES = SEVENTH;
enum Shift { NO_SHIFT, ZEROS, OFFSETS };

constexpr int BITS = LOW_BITS + HIGH_BITS, MIDDLE = 1 << (BITS - 1), NUMBERS_PER_GROUP = SHIFT == NO_SHIFT ? 1 : 2;
constexpr u32 EACH_BYTE = 0x01010101;
// As a byte, a level on an even grid comes at the top, which gives it its sign, and so counts 2^LEVEL_SHIFT times.
constexpr int LEVEL_SHIFT = HAS_TABLE ? 0 : 8 - BITS;

// The words of 32 codes.
struct Unit {
  u32 low[LOW_BITS], high[HIGH_BITS ? HIGH_BITS : 1];
};

// Each weight is read once, so these loads stream past the cache.
template <int COUNT>
INLINE void fetch_words(u32* words, const u32* from) {
  if constexpr (COUNT == 1) {
    words[0] = __ldcs(from);
  } else if constexpr (COUNT == 2) {
    const uint2 pair = __ldcs((const uint2*)from);
    words[0] = pair.x, words[1] = pair.y;
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; i += 4) {
      const uint4 four = __ldcs((const uint4*)from + i / 4);
      words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
  }
}

template <int PLANE_BITS, int QUADS>
INLINE void read_plane(u32* words, const void* row, u32 first) {
  constexpr int COUNT = (QUADS * PLANE_BITS + 7) / 8;
  const auto run = *(const Pack<u32, COUNT>*)((const u32*)row + first * PLANE_BITS / 8);
#pragma unroll
  for (int i = 0; i < COUNT; i++) words[i] = QUADS * PLANE_BITS < 8 ? run.at[i] >> first * PLANE_BITS % 8 : run.at[i];
}

// A unit that starts with the QUADS quads from `first` on, which is a multiple of that, of a row's two planes.
template <int QUADS>
INLINE Unit read_quads(const void* low, const void* high, u32 first) {
  Unit words = {};
  read_plane<LOW_BITS, QUADS>(words.low, low, first);
  if constexpr (HIGH_BITS > 0) read_plane<HIGH_BITS, QUADS>(words.high, high, first);
  return words;
}

// __byte_perm spends an instruction on masking its selector.
INLINE u32 permute(u32 low, u32 high, u32 selector) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

// A byte at the bottom of a half type is a tiny number in proportion to it, so one multiply-add converts two bytes.
// The type's largest power of two, 2^TOP, brings a step of the byte to 2^STEP.
template <class Half>
struct Halves;

template <>
struct Halves<float16> {
  static constexpr int TOP = 15, STEP = -9;
  static INLINE u32 powers(int exponent) { return (exponent + TOP << 10) * 0x10001u; }
  static INLINE u32 multiply_add(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
};

template <>
struct Halves<bfloat16> {
  static constexpr int TOP = 127, STEP = -6;
  static INLINE u32 powers(int exponent) { return (exponent + TOP << 7) * 0x10001u; }
  static INLINE u32 multiply_add(u32 a, u32 b, u32 c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
};

INLINE float fetch_number(const float* from) { return __ldcs(from); }
INLINE float16 fetch_number(const float16* from) { return {__ldcs(&from->bits)}; }

// A group's scale, and its zero point or offset, as they are stored.
struct alignas(2 * sizeof(SCALE_TYPE)) Numbers {
  SCALE_TYPE scale, shift;

  // Through the cache, for a kernel that comes back for the line's next groups.
  static INLINE Numbers at(const SCALE_TYPE* line, u32 group) {
    return {line[group * NUMBERS_PER_GROUP], line[(group + 1) * NUMBERS_PER_GROUP - 1]};
  }

  // The sum of x · weight within the group, from the sums of x · level and of x. With x = 1 it is one weight.
  INLINE float sum(float of_levels, float of_x) const {
    const float factor = widen(scale);
    // Levels are the codes less MIDDLE.
    if constexpr (SHIFT == ZEROS) return (of_levels + (MIDDLE - widen(shift)) * of_x) * factor;
    else if constexpr (SHIFT == OFFSETS) return of_levels * factor + (widen(shift) + MIDDLE * factor) * of_x;
    else return of_levels * factor;
  }
};

// The lines of a weight from `first` on, each of `units` units and `groups` groups. Indices count from there.
struct Lines {
  const u32 *low, *high;
  const SCALE_TYPE* numbers;

  INLINE Lines(const Params& p, i64 first, int units, int groups)
      : low((const u32*)p.data[LOW_CODES] + p.operand[LOW_CODES].offset + first * units * LOW_BITS),
        high((const u32*)p.data[HIGH_CODES] + p.operand[HIGH_CODES].offset + first * units * HIGH_BITS),
        numbers((const SCALE_TYPE*)p.data[SCALES] + p.operand[SCALES].offset + first * groups * NUMBERS_PER_GROUP) {}

  INLINE Unit unit(u32 index) const {
    Unit words = {};
    fetch_words<LOW_BITS>(words.low, low + i64(index) * LOW_BITS);
    if constexpr (HIGH_BITS > 0) fetch_words<HIGH_BITS>(words.high, high + i64(index) * HIGH_BITS);
    return words;
  }

  INLINE Numbers group(u32 index) const {
    Numbers stored = {fetch_number(numbers + index * NUMBERS_PER_GROUP)};
    if constexpr (SHIFT != NO_SHIFT) stored.shift = fetch_number(numbers + index * NUMBERS_PER_GROUP + 1);
    return stored;
  }
};

// Gives levels as floats, or with AS_BYTES, as bytes or halves. `quad` must be a constant once loops are unrolled.
template <bool AS_BYTES>
struct Decoder {
  // Floats, or bytes at the bottom of each word. So few entries seldom share a bank.
  const u32* table;
  u32 zero, two_to_23;

  // Each of a block's threads makes one. A barrier must come before any decoding.
  // `zero` must be unknown to the compiler: a constant in a register lets one instruction mask a code and set it in.
  INLINE explicit Decoder(u32 zero) : table(nullptr), zero(zero), two_to_23(0x4b000000 + zero) {
    if constexpr (HAS_TABLE && !(AS_BYTES && BITS == 4)) {
      __shared__ u32 entries[1 << BITS];
      constexpr u32 words[] = {LEVELS};
      for (u32 code = threadIdx.x; code < 1 << BITS; code += blockDim.x) {
        // With a condition in the place of this mask, the compiler would index a copy of the words in local memory.
        u32 word = 0;
#pragma unroll
        for (int i = 0; i < int(sizeof(words) / 4); i++) word |= words[i] & -u32(code / 4 == i);
        const int level = int(word << (24 - code % 4 * 8)) >> 24;
        entries[code] = AS_BYTES ? u32(level) & 255 : __float_as_uint(float(level));
      }
      table = entries;
    }
  }

  // The four codes, each at the bottom of a byte.
  static INLINE u32 code_bytes(const Unit& unit, int quad) {
    const int low_bit = quad * LOW_BITS, high_bit = quad * HIGH_BITS;
    const u32 low = unit.low[low_bit / 8] >> low_bit % 8 & ((1u << LOW_BITS) - 1) * EACH_BYTE;
    const u32 high = unit.high[high_bit / 8] >> high_bit % 8 & ((1u << HIGH_BITS) - 1) * EACH_BYTE;
    return low | high << LOW_BITS;
  }

  // One shift turns all four codes into byte offsets, since none has more than six bits.
  INLINE u32 look_up(const Unit& unit, int quad, int index) const {
    const u32 offset = __byte_perm(code_bytes(unit, quad) << 2, 0, 0x4440 + index);
    return *(const u32*)((const char*)table + offset);
  }

  // A table of 16 fits in registers. These are the levels, XOR `flip`, of the four nibbles in one half of `word`.
  static INLINE u32 look_up_nibbles(u32 word, int half, u32 flip) {
    constexpr u32 words[] = {LEVELS, 0, 0, 0};
    const u32 within = (word & 0x77777777) >> 16 * half, which = (word >> 1 & 0x44444444 | 0x32103210) >> 16 * half;
    const u32 lower = permute(words[0] ^ flip, words[1] ^ flip, within);
    const u32 upper = permute(words[2] ^ flip, words[3] ^ flip, within);
    return permute(lower, upper, which);
  }

  INLINE u32 level_bytes(const Unit& unit, int quad) const {
    static_assert(AS_BYTES, "the table holds floats");
    if constexpr (HAS_TABLE && BITS == 4) {
      const u32 word = unit.low[quad / 2];
      return permute(look_up_nibbles(word, 0, 0), look_up_nibbles(word, 1, 0), quad % 2 ? 0x7531 : 0x6420);
    } else if constexpr (HAS_TABLE) {
      u32 bytes = 0;
#pragma unroll
      for (int index = 0; index < 4; index++) bytes += look_up(unit, quad, index) << 8 * index;
      return bytes;
    } else if constexpr (HIGH_BITS > 0) {
      return code_bytes(unit, quad) << LEVEL_SHIFT;
    } else {
      const int bit = quad * BITS;
      return unit.low[bit / 8] << (LEVEL_SHIFT - bit % 8) & (256u - (1u << LEVEL_SHIFT)) * EACH_BYTE;
    }
  }

  // Pair 0 or 1 of the quad's levels, exactly, times 2^STEP. They pass through unsigned bytes, with a bias.
  template <class Half>
  INLINE u32 level_halves(const Unit& unit, int quad, int pair) const {
    using Type = Halves<Half>;
    constexpr int BIAS_BIT = HAS_TABLE ? 7 : BITS - 1;
    const u32 spread = pair ? 0x4342 : 0x4140;
    u32 biased;
    int place = 0;
    if constexpr (HAS_TABLE && BITS == 4) {
      biased = permute(look_up_nibbles(unit.low[quad / 2], pair, 128 * EACH_BYTE), 0, quad % 2 ? 0x4341 : 0x4240);
    } else if constexpr (HAS_TABLE || BITS == 8) {
      biased = permute(level_bytes(unit, quad) ^ 128 * EACH_BYTE, 0, spread);
    } else if constexpr (HIGH_BITS > 0) {
      biased = permute(code_bytes(unit, quad) ^ MIDDLE * EACH_BYTE, 0, spread);
    } else {
      place = quad * BITS % 8;
      const u32 fields = permute(unit.low[quad * BITS / 8], 0, spread), each = 0x10001u << place;
      // (fields ^ bias) & mask. Left alone, the compiler makes two instructions of it.
      asm("lop3.b32 %0, %1, %2, %3, 0x28;" : "=r"(biased) : "r"(fields), "r"(MIDDLE * each), "r"((2 * MIDDLE - 1) * each));
    }
    return Type::multiply_add(biased, Type::powers(Type::TOP - place), Type::powers(Type::STEP + BIAS_BIT) | 0x80008000);
  }

  // Flipping its top bit adds MIDDLE to a level on an even grid. Set into the mantissa of 2^23, it then needs no
  // conversion, which would run at a quarter of the rate.
  INLINE float level(const Unit& unit, int quad, int index) const {
    static_assert(!AS_BYTES, "the table holds bytes");
    if constexpr (HAS_TABLE) {
      return __uint_as_float(look_up(unit, quad, index));
    } else {
      constexpr u32 TOP_BITS = (HIGH_BITS ? MIDDLE : BITS == 2 ? 0xaa : BITS == 4 ? 0x88 : 0x80) * EACH_BYTE;
      const int bit = quad * LOW_BITS, place = index % 2 * 8 + (HIGH_BITS ? 0 : bit % 8);
      const u32 biased = (HIGH_BITS ? code_bytes(unit, quad) : unit.low[bit / 8]) ^ TOP_BITS;
      const u32 half = index < 2 ? biased : biased >> 16;
      const float down = 1.0f / (1 << place);
      return fmaf(__uint_as_float(half & ((1u << BITS) - 1) << place | two_to_23), down, -(down * 8388608 + MIDDLE));
    }
  }
};
