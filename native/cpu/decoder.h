// The decoder of packed weights, through which every quantised kernel loads. linmat/core/formats.py has the layout.
//
// A register holds a word of the low plane in each lane. One field of it is a quad of codes in each lane.
#pragma once

#include "matrix.h"

enum { UNIT = 32, SMALLEST_GROUP = 16, TABLE_PART = 16, EACH_BYTE = 0x01010101 };

typedef uint8_t bytes __attribute__((vector_size(VECTOR_BYTES)));

#define ALTERNATE(i, first) 2 * i + first

// What a kernel is compiled for. The rest of a format costs a branch for each group at most.
typedef struct {
    int low_bits, high_bits, has_table;
    // See dot_bytes.h.
    int vnni;
} Kind;

// Runs `statement` with KIND as a constant.
#define KIND_CASE(low, high, table, statement) \
    case 2 * (low + high) + table: {           \
        const Kind KIND = {low, high, table};  \
        statement;                             \
    } break;
#define KIND_CASES(low, high, statement) KIND_CASE(low, high, 0, statement) KIND_CASE(low, high, 1, statement)
#define WITH_KIND(format, statement)                  \
    switch (2 * (format).bits + (format).has_table) { \
        KIND_CASES(2, 0, statement)                   \
        KIND_CASES(2, 1, statement)                   \
        KIND_CASES(4, 0, statement)                   \
        KIND_CASES(4, 1, statement)                   \
        KIND_CASES(4, 2, statement)                   \
        KIND_CASE(8, 0, 0, statement)                 \
    }

INLINE int middle_of(Kind kind) { return 1 << (kind.low_bits + kind.high_bits - 1); }
INLINE int fields_of(Kind kind) { return 8 / kind.low_bits; }
// Levels come as unsigned bytes, each this much more than its level.
INLINE int bias_of(Kind kind) { return kind.has_table ? 128 : middle_of(kind); }

// A format's biased levels in parts of 16, each repeated to fill a register.
typedef struct {
    bytes parts[MAX_LEVELS / TABLE_PART];
    // The level of each code of 4 bits, on any grid, for registers of 16 floats.
    vec reals;
} Table;

static Table table_of(const Format *format) {
    Table table;
    for (int part = 0; part < MAX_LEVELS / TABLE_PART; part++) {
        uint8_t *entries = (uint8_t *)&table.parts[part];
        for (int i = 0; i < VECTOR_BYTES; i++) entries[i] = format->levels[part * TABLE_PART + i % TABLE_PART] + 128;
    }
    for (int code = 0; code < LANES; code++) table.reals[code] = format->has_table ? format->levels[code] : (code ^ 8) - 8;
    return table;
}

// The entries of one part of a table. Unless all indices are `in_range`, those past the part give 0.
INLINE bytes look_up(bytes part, bytes indices, int in_range) {
#if defined(__AVX2__)
    // This instruction gives 0 only where an index has its top bit set.
    if (!in_range) indices = __builtin_elementwise_add_sat(indices, (bytes){0} + (128 - TABLE_PART));
#if VECTOR_BYTES == 64
    return (bytes)__builtin_ia32_pshufb512(part, indices);
#else
    return (bytes)__builtin_ia32_pshufb256(part, indices);
#endif
#elif defined(__wasm__)
    return (bytes)__builtin_wasm_swizzle_i8x16(part, indices);
#elif defined(__aarch64__)
    bytes entries;
    __asm__("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(entries) : "w"(part), "w"(indices));
    return entries;
#else
    // SSE2 cannot shuffle bytes, so `level_bytes` reads its table from memory.
#define HAS_NO_LOOK_UP
    __builtin_unreachable();
#endif
}

#ifdef HAS_NO_LOOK_UP
NO_INLINE __attribute__((pure)) bytes look_up_singly(const Table *table, bytes indices) {
    bytes entries;
    UNROLL for (int i = 0; i < VECTOR_BYTES; i++) entries[i] = ((const uint8_t *)table)[indices[i]];
    return entries;
}
#endif

// A word of the low plane in each lane, and the bits of the high plane that go with it, from each byte's lowest on.
typedef struct {
    words low, high;
} Codes;

// So many words of the low plane share one of the high.
INLINE int sharers_of(Kind kind) { return kind.high_bits ? kind.low_bits / kind.high_bits : 1; }

// The codes of neighbouring words of one row.
INLINE Codes codes_along(Kind kind, const char *low, const char *high) {
    Codes codes = {(words)load(low)};
    if (!kind.high_bits) return codes;
    const int sharers = sharers_of(kind);
    words shared = {0};
    __builtin_memcpy(&shared, high, VECTOR_BYTES / sharers);
#define SHARED_WORD(i, sharers) i / sharers
#define SHARED_SHIFT(i, sharers) i % sharers * 8 / sharers
    if (sharers == 2) codes.high = __builtin_shufflevector(shared, shared, EACH_LANE(SHARED_WORD, 2));
    else codes.high = __builtin_shufflevector(shared, shared, EACH_LANE(SHARED_WORD, 4));
    codes.high >>= (words){EACH_LANE(SHARED_SHIFT, sharers)};
    return codes;
}

// The codes of word `index` of as many rows as there are lanes, from planes whose words are `pitch` apart.
INLINE Codes codes_across(Kind kind, const real *low, const real *high, isize pitch, size_t index) {
    Codes codes = {(words)load(low + index * pitch)};
    const int sharers = sharers_of(kind);
    const int shift = index % sharers * 8 / sharers;
    if (kind.high_bits) codes.high = (words)load(high + index / sharers * pitch) >> shift;
    return codes;
}

// On an even grid, flipping its top bit turns a code in two's complement into its biased level.
INLINE Codes flip_signs(Kind kind, Codes codes) {
    if (kind.has_table) return codes;
    if (kind.high_bits) codes.high ^= kind.high_bits == 1 ? 0xFFFFFFFF : 0xAAAAAAAA;
    else codes.low ^= kind.low_bits == 2 ? 0xAAAAAAAA : kind.low_bits == 4 ? 0x88888888 : 0x80808080;
    return codes;
}

// The biased levels of one field.
INLINE bytes level_bytes(Kind kind, const Table *table, Codes stored, int field) {
    Codes codes = flip_signs(kind, stored);
    words quads = codes.low >> field * kind.low_bits & ((1u << kind.low_bits) - 1) * EACH_BYTE;
    if (kind.high_bits)
        quads |= (codes.high >> field * kind.high_bits & ((1u << kind.high_bits) - 1) * EACH_BYTE) << kind.low_bits;
    if (!kind.has_table) return (bytes)quads;
#ifdef HAS_NO_LOOK_UP
    return look_up_singly(table, (bytes)quads);
#else
    const int parts = (2 * middle_of(kind) + TABLE_PART - 1) / TABLE_PART;
    bytes levels = {0};
    UNROLL for (int part = 0; part < parts; part++)
        levels |= look_up(table->parts[part], (bytes)quads - (uint8_t)(part * TABLE_PART), parts == 1);
    return levels;
#endif
}

#ifdef __wasm__
// The level of code `index` of each lane's word. Shifts take no constants, for which V8 has no registers to spare.
INLINE vec real_levels(Kind kind, const Table *table, Codes codes, int index) {
    const int field = index / 4, byte = index % 4, in_place = !kind.has_table && !kind.high_bits;
    const int width = kind.has_table ? 8 : kind.low_bits + kind.high_bits;
    const uint32_t top_bits = (uint32_t)bias_of(kind) * EACH_BYTE;
    words levels = in_place ? codes.low : (words)level_bytes(kind, table, codes, field) ^ top_bits;
    const int end = 8 * byte + (in_place ? field * width : 0) + width;
    return __builtin_convertvector((mask)(levels << (32 - end)) >> (32 - width), vec);
}
#else
// The level of code `index` of each lane's word. Its bits are read as the mantissa of a float whose exponent gives
// the last of them the value 1. That takes one mask and one exact subtraction, which compete with no multiplier.
INLINE vec real_levels(Kind kind, const Table *table, Codes codes, int index) {
    const int field = index / 4, byte = index % 4, in_place = !kind.has_table && !kind.high_bits;
#if VECTOR_BYTES == 64
    // This instruction looks at the lowest four bits of each lane alone.
    if (kind.low_bits == 4 && !kind.high_bits)
        return __builtin_ia32_permvarsf512(table->reals, (mask)(codes.low >> (8 * byte + 4 * field)));
#endif
    const int width = in_place ? kind.low_bits : 8, shift = byte % 2 * 8 + (in_place ? field * kind.low_bits : 0);
    words biased = in_place ? flip_signs(kind, codes).low : (words)level_bytes(kind, table, codes, field);
    words half = (byte < 2 ? biased : biased >> 16) | 0xFFFF0000;
#if VECTOR_BYTES == 32
    // Without this the compiler sets the exponent anew for each code.
    __asm__("" : "+x"(half));
#endif
    vec offset = (vec)(half & (((1u << width) - 1) << shift | (150u - shift) << 23));
    return offset - (real)((1 << (23 - shift)) + bias_of(kind));
}
#endif

// A group's zero point or offset as it applies to levels, which are the codes less the middle one.
INLINE vec shift_for_levels(const Format *format, vec scale, vec stored) {
    real middle = 1 << (format->bits - 1);
    return format->shift == ZEROS ? middle - stored : stored + middle * scale;
}

// The sum of x · weight within a group, from the sums of x · level and of x. With x = 1 it is one weight.
INLINE vec shifted_sum(isize kind_of_shift, vec scale, vec shift, vec of_levels, vec of_x) {
    return kind_of_shift == ZEROS ? (of_levels + shift * of_x) * scale : of_levels * scale + shift * of_x;
}
