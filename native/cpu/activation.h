// The activations of linmat/core/scalars.py in vector form. One that is missing here is left to its NumPy form.
#pragma once

#include "vector.h"

#if REAL_BYTES == 4
enum { MANTISSA_BITS = 23, EXPONENT_BIAS = 127, EXP_TERMS = 7, EXP_LOWEST = -87 };
#else
enum { MANTISSA_BITS = 52, EXPONENT_BIAS = 1023, EXP_TERMS = 13, EXP_LOWEST = -708 };
#endif

INLINE vec absolute(vec x) { return (vec)((mask)x & ~(mask)splat(-0.0)); }

// 2^lift · exp(-x) for x ≥ 0, as 2^n · exp(r) with |r| ≤ ln(2) / 2. Subnormal results are 0.
INLINE vec lifted_decay(vec x, int lift) {
    mask in_range = x < (real)(lift * 0.69 - EXP_LOWEST);
    x = choose(in_range, -x, splat(0));
    // Adding this pushes the fraction out of the mantissa, and leaves n in its low bits.
    vec rounder = splat(3 * ((real_bits)1 << (MANTISSA_BITS - 1)));
    vec shifted = x * (real)1.4426950408889634 + rounder, n = shifted - rounder;
    // ln(2) in two parts, the first so short that its product with n is exact.
    vec r = x - n * (real)0.693359375 + n * (real)2.1219444005469058277e-4;
    real coefficient = 1;
    UNROLL for (int i = 2; i <= EXP_TERMS; i++) coefficient /= i;
    vec taylor = splat(coefficient);
    UNROLL for (int i = EXP_TERMS; i > 1; i--) taylor = taylor * r + (i > 2 ? coefficient *= i : 1);
    vec power = (vec)(((mask)shifted - (mask)rounder + (EXPONENT_BIAS + lift)) << MANTISSA_BITS);
    return choose(in_range, (taylor * r + 1) * power, splat(0));
}

INLINE vec decay(vec x) { return lifted_decay(x, 0); }

// x times the logistic function of `gate`.
INLINE vec gated(vec x, vec gate) {
    vec small = decay(absolute(gate));
    return x * choose(gate < 0, small, splat(1)) / (1 + small);
}

// The tail is computed by itself, so that small results keep their digits.
INLINE vec gelu(vec x, const Product *plan) {
    vec z = absolute(x) * (real)0.7071067811865476;
    vec t = 2 / (2 + choose(z < 26, z, splat(26)));
    vec u = (real)plan->series_shift + (real)plan->series_stretch * t, current = {0}, previous = {0};
    for (isize i = plan->series_terms - 1; i > 0; i--) {
        vec next = 2 * u * current + ((real)plan->series[i] - previous);
        previous = current;
        current = next;
    }
    vec tail = (real)0.5 * t * (u * current - previous + (real)plan->series[0]) * decay(z * z);
    return x * choose(x < 0, tail, 1 - tail);
}

INLINE vec activate(vec x, const Product *plan) {
    switch (plan->activation) {
    case RELU: return choose(x < 0, splat(0), x);
    case GELU: return gelu(x, plan);
    // (1 + tanh(u)) / 2 is the logistic function of 2u.
    case GELU_TANH: return gated(x, (real)1.5957691216057308 * x * (1 + (real)0.044715 * x * x));
    case SILU: return gated(x, x);
    default: return x;
    }
}
