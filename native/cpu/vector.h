// `vec`: one register of `real`, in the compiler's own vector arithmetic. The build sets VECTOR_BYTES and REAL_BYTES.
#pragma once

#include "plan.h"

#define LANES (VECTOR_BYTES / REAL_BYTES)
#define NO_UNROLL _Pragma("clang loop unroll(disable)")
#if __has_feature(address_sanitizer)
#define UNROLL NO_UNROLL
#else
#define UNROLL _Pragma("clang loop unroll(full)")
#endif

#if REAL_BYTES == 4
typedef float real;
typedef int32_t real_bits;
enum { WIDE = FLOAT32 };
#else
typedef double real;
typedef int64_t real_bits;
enum { WIDE = FLOAT64 };
#endif

#define VECTOR_OF(type) type __attribute__((vector_size(LANES * sizeof(type))))
typedef VECTOR_OF(real) vec;
typedef VECTOR_OF(real_bits) mask;

// f(lane, s) for every lane, as a list.
#define LANES_2(f, s, i) f((i), s), f((i + 1), s)
#define LANES_4(f, s, i) LANES_2(f, s, i), LANES_2(f, s, i + 2)
#define LANES_8(f, s, i) LANES_4(f, s, i), LANES_4(f, s, i + 4)
#define LANES_16(f, s, i) LANES_8(f, s, i), LANES_8(f, s, i + 8)

// EACH_DISTANCE(f) is f(1) f(2) ... f(LANES / 2): shuffles need their pattern as a constant.
#if LANES == 2
#define EACH_LANE(f, s) LANES_2(f, s, 0)
#define EACH_DISTANCE(f) f(1)
#elif LANES == 4
#define EACH_LANE(f, s) LANES_4(f, s, 0)
#define EACH_DISTANCE(f) f(1) f(2)
#elif LANES == 8
#define EACH_LANE(f, s) LANES_8(f, s, 0)
#define EACH_DISTANCE(f) f(1) f(2) f(4)
#else
#define EACH_LANE(f, s) LANES_16(f, s, 0)
#define EACH_DISTANCE(f) f(1) f(2) f(4) f(8)
#endif

#define SAME(i, x) x
#define PARTNER(i, s) (i ^ s)
#define PARTNERS(v, s) __builtin_shufflevector(v, v, EACH_LANE(PARTNER, s))

INLINE vec splat(real x) { return (vec){EACH_LANE(SAME, x)}; }

INLINE vec load(const void *from) {
    vec v;
    __builtin_memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(void *to, vec v) { __builtin_memcpy(to, &v, sizeof v); }

#define CHOOSE(condition, yes, no) (((condition) & (yes)) | (~(condition) & (no)))
INLINE vec choose(mask condition, vec yes, vec no) { return (vec)CHOOSE(condition, (mask)yes, (mask)no); }

INLINE real sum_lanes(vec v) {
#define ADD_PARTNERS(s) v += PARTNERS(v, s);
    EACH_DISTANCE(ADD_PARTNERS)
    return v[0];
}

// Swaps the off-diagonal blocks of each size in turn.
INLINE void transpose(vec rows[LANES]) {
#define UPPER(i, s) (i & s ? LANES + i - s : i)
#define LOWER(i, s) (i & s ? LANES + i : i + s)
#define SWAP_BLOCKS(s)                                                     \
    UNROLL for (int r = 0; r < LANES; r++) if (!(r & s)) {                 \
        vec a = rows[r], b = rows[r | s];                                  \
        rows[r] = __builtin_shufflevector(a, b, EACH_LANE(UPPER, s));      \
        rows[r | s] = __builtin_shufflevector(a, b, EACH_LANE(LOWER, s));  \
    }
    EACH_DISTANCE(SWAP_BLOCKS)
}

// The address is an integer because it may lie outside any array, where a pointer may not.
INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 3); }
