// What a quantised layer does to its input: each row is gated, normalised, multiplied by the factors and rotated while
// it lies in the cache.
#pragma once

#include "butterfly.h"
#include "normalize.h"

typedef struct {
    const Prologue *plan;
    Buffers buffers;
} PrologueJob;

static void prologue_task(const void *context, isize first, isize last, char *scratch) {
    const PrologueJob *job = context;
    const Prologue *p = job->plan;
#define MATRIX(operand) matrix_of(&p->operand, &p->gate.batch, 0, job->buffers)
    const Matrix x = MATRIX(x), gate = MATRIX(gate.a), factors = MATRIX(factors), norm = MATRIX(norm), out = MATRIX(gate.out);
    const isize k = p->gate.k, padded = round_up(k, LANES);
    real *values = (real *)scratch, *weight = values + padded;
    Line line = line_of(k);
    line.x = line.out = values, line.weight = weight, line.ahead = (uintptr_t)values;
    if (norm.data) gather(weight, 0, norm, 1, k);

    for (isize row = first; row < last; row++) {
        gather(values, 0, from(x, row, 0), 1, k);
        for (isize col = 0; p->gate.activation != IDENTITY && col < k; col += LANES)
            store(values + col, load(values + col) * activate(read_lanes(gate, row, col, k - col), &p->gate));
        if (norm.data) norm_line(&line, 0, p->root_eps);
        for (isize col = 0; factors.data && col < k; col += LANES)
            store(values + col, load(values + col) * read_lanes(factors, 0, col, k - col));
        Fetch nothing = {(uintptr_t)values, (uintptr_t)values};
        if (p->block > 1) first_pass(values, values, padded, p->block, p->scale, &nothing);
        scatter_lines(from(out, row, 0), values, 0, 1, k);
    }
}

// A block is at most 2 · RADIX vectors.
EXPORT int KERNEL(prologue)(const Prologue *plan, Buffers buffers) {
    PrologueJob job = {plan, buffers};
    const isize rows = plan->gate.m, k = plan->gate.k;
    return run_tasks(prologue_task, &job, rows, threads_for((double)rows * k), 2 * round_up(k, LANES) * sizeof(real));
}
