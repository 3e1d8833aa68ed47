// Rounds each group of each row of floats to 8-bit codes, as the spec `Quantize` describes.
#pragma once

#include "matrix.h"
#include "pool.h"

typedef VECTOR_OF(int8_t) lane_bytes;

typedef struct {
    const Rounding *plan;
    Matrix x, codes, scales;
} Rounder;

// As integers, magnitudes keep their order, and an infinity or a NaN comes out on top.
INLINE real scale_of(const real *values, isize count, real largest) {
    mask sizes = {0};
    for (isize i = 0; i < count; i += LANES)
        sizes = __builtin_elementwise_max(sizes, (mask)load(values + i) & INT32_MAX);
    vec size = (vec)((mask){0} + __builtin_reduce_max(sizes));
    return size[0] < __builtin_inff() ? size[0] / largest : __builtin_nanf("");
}

INLINE void round_group(int8_t *codes, const real *values, isize count, real scale, real largest) {
    // Beside this number the last bit is worth 1, so adding it rounds half to even, into the low byte.
    const real rounder = 0x1.8p23f;
    for (isize i = 0; i < count; i += LANES) {
        vec steps = load(values + i) / scale;
        steps = choose(steps > largest, splat(largest), choose(steps < -largest, splat(-largest), steps));
        lane_bytes rounded = __builtin_convertvector((mask)(steps + rounder), lane_bytes);
        __builtin_memcpy(codes + i, &rounded, LANES);
    }
}

static void round_task(const void *context, isize first, isize last, char *scratch) {
    const Rounder *r = context;
    const Rounding *plan = r->plan;
    real *values = (real *)scratch;
    isize group = plan->group, groups = ceil_div(plan->k, group);
    __builtin_memset(values + plan->k, 0, (groups * group - plan->k) * sizeof(real));
    for (isize row = first; row < last; row++) {
        gather(values, 0, from(r->x, row, 0), 1, plan->k);
        for (isize g = 0; g < groups; g++) {
            real scale = *(real *)at(r->scales, row, g) = scale_of(values + g * group, group, plan->largest);
            int8_t *codes = (int8_t *)at(r->codes, row, 0) + g * group;
            if (scale > 0) round_group(codes, values + g * group, group, scale, plan->largest);
            else __builtin_memset(codes, 0, group);
        }
    }
}

EXPORT int KERNEL(quantize)(const Rounding *plan, Buffers buffers) {
    const Batch one = {1};
    Rounder r = {
        plan,
        matrix_of(&plan->x, &one, 0, buffers),
        matrix_of(&plan->codes, &one, 0, buffers),
        matrix_of(&plan->scales, &one, 0, buffers),
    };
    size_t line_bytes = round_up(plan->k, plan->group) * sizeof(real);
    return run_tasks(round_task, &r, plan->m, threads_for(plan->k / 2.0 * plan->m), line_bytes);
}
