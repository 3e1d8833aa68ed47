// Integer dot products of biased levels with 8-bit inputs. Each lane of a result sums the four bytes of that lane.
#pragma once

#include "decoder.h"

typedef int16_t pairs __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t pair_bits __attribute__((vector_size(VECTOR_BYTES)));

// In each lane, the sum of the products of its two halves.
INLINE mask dot_pairs(pairs a, pairs b) {
#if defined(__AVX512BW__)
    return (mask)__builtin_ia32_pmaddwd512(a, b);
#elif defined(__AVX2__)
    return (mask)__builtin_ia32_pmaddwd256(a, b);
#elif defined(__SSE2__)
    return (mask)__builtin_ia32_pmaddwd128(a, b);
#elif defined(__wasm__)
    return (mask)__builtin_wasm_dot_s_i32x4_i16x8(a, b);
#else
    // A product of a biased level and an input fits in 16 bits. Arm adds such pairs in one instruction.
    pairs products = a * b;
    return __builtin_convertvector(__builtin_shufflevector(products, products, EACH_LANE(ALTERNATE, 0)), mask) +
           __builtin_convertvector(__builtin_shufflevector(products, products, EACH_LANE(ALTERNATE, 1)), mask);
#endif
}

// The even or the odd bytes, widened.
INLINE pairs signed_pairs(bytes all, int odd) { return (pairs)((pair_bits)all << (odd ? 0 : 8)) >> 8; }
INLINE pairs unsigned_pairs(bytes all, int odd) { return (pairs)(odd ? (pair_bits)all >> 8 : (pair_bits)all & 0xFF); }

// Most processors with AVX-512 have VNNI, which adds a lane's four products to its sum in one instruction.
// Nothing else needs it, so only the kernels for rounded inputs are compiled both ways.
#ifdef __AVX512BW__
INLINE int uses_vnni(void) { return has_vnni(); }

INLINE mask add_dot_bytes(mask sums, bytes levels, vec inputs) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(levels), "v"(inputs));
    return sums;
}
#else
INLINE int uses_vnni(void) { return 0; }
INLINE mask add_dot_bytes(mask sums, bytes levels, vec inputs) { __builtin_unreachable(); }
#endif

INLINE Kind with_vnni(Kind kind) { return (Kind){kind.low_bits, kind.high_bits, kind.has_table, 1}; }

// Otherwise x86 multiplies bytes without widening them, but into 16-bit sums. All the fields of a word fit there unless
// its levels take a whole byte.
INLINE int multiplies_bytes(Kind kind) {
#if defined(__AVX2__)
    return kind.vnni || bias_of(kind) < 128;
#else
    return 0;
#endif
}

INLINE pairs dot_byte_pairs(bytes levels, bytes inputs) {
#if defined(__AVX512BW__)
    return (pairs)__builtin_ia32_pmaddubsw512(levels, inputs);
#elif defined(__AVX2__)
    return (pairs)__builtin_ia32_pmaddubsw256(levels, inputs);
#else
    __builtin_unreachable();
#endif
}

// The vectors that hold the inputs for one register of words.
INLINE int input_vectors(Kind kind) { return fields_of(kind) * (multiplies_bytes(kind) ? 1 : 2); }

// Stores the inputs that meet one field, and returns each lane's sum of them.
INLINE mask arrange_bytes(Kind kind, vec *to, int field, bytes inputs) {
    if (multiplies_bytes(kind)) to[field] = (vec)inputs;
    else UNROLL for (int odd = 0; odd < 2; odd++) to[2 * field + odd] = (vec)signed_pairs(inputs, odd);
    return dot_pairs(signed_pairs(inputs, 0) + signed_pairs(inputs, 1), (pairs){0} + 1);
}

INLINE mask add_dot_levels(Kind kind, const Table *table, mask sums, Codes codes, const vec *arranged) {
    pairs narrow_sums = {0};
    UNROLL for (int field = 0; field < fields_of(kind); field++) {
        bytes levels = level_bytes(kind, table, codes, field);
        if (kind.vnni) sums = add_dot_bytes(sums, levels, arranged[field]);
        else if (multiplies_bytes(kind)) narrow_sums += dot_byte_pairs(levels, (bytes)arranged[field]);
        else UNROLL for (int odd = 0; odd < 2; odd++)
            sums += dot_pairs(unsigned_pairs(levels, odd), (pairs)arranged[2 * field + odd]);
    }
    return multiplies_bytes(kind) && !kind.vnni ? sums + dot_pairs(narrow_sums, (pairs){0} + 1) : sums;
}
