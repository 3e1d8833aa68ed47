// The rotary embedding, with a decoder's writes to its cache. A task does all the heads of one token.
#pragma once

#include "matrix.h"
#include "pool.h"

// Enough terms of Taylor's series for an eighth of a turn.
enum { SINE_TERMS = REAL_BYTES == 4 ? 5 : 9 };

typedef struct {
    const Rope *plan;
    Buffers buffers;
} Tokens;

// The cosines and sines of a position's angles. The product overflows by whole turns, so no position loses accuracy.
static void angles_of(int32_t position, const uint64_t *turns, isize pairs, real *cosines, real *sines) {
    for (isize first = 0; first < pairs; first += LANES) {
        vec r = {0};
        mask quarter = {0};
        for (isize i = 0; i < min(LANES, pairs - first); i++) {
            uint64_t angle = turns[first + i] * (uint64_t)(int64_t)position, nearest = (angle + (1ull << 61)) >> 62;
            quarter[i] = nearest;
            r[i] = (int64_t)(angle - (nearest << 62)) * (6.283185307179586 * 0x1p-64);
        }
        vec sine = splat(1), cosine = splat(1);
        UNROLL for (int n = 2 * SINE_TERMS; n > 0; n -= 2) {
            sine = 1 - sine * (r * r * (real)(1.0 / (n * (n + 1))));
            cosine = 1 - cosine * (r * r * (real)(1.0 / (n * (n - 1))));
        }
        sine *= r;
        vec side = choose(quarter >= 2, splat(-1), splat(1));
        store(cosines + first, side * choose((quarter & 1) != 0, -sine, cosine));
        store(sines + first, side * choose((quarter & 1) != 0, cosine, sine));
    }
}

INLINE int32_t position_at(Matrix positions, isize token) { return *(const int32_t *)at(positions, token, 0); }

// One element of each pair of a row: the first ones or the second.
INLINE Matrix side_of(Matrix row, const Rope *p, int second) {
    row = from(row, 0, second * (p->interleaved ? 1 : p->pairs));
    row.col_step *= p->interleaved ? 2 : 1;
    return row;
}

static void rope_task(const void *context, isize first_task, isize last_task, char *scratch) {
    const Rope *p = ((const Tokens *)context)->plan;
    Buffers buffers = ((const Tokens *)context)->buffers;
    const uint64_t *turns = (const uint64_t *)buffer_at(buffers, p->turns_slot);
    real *cosines = (real *)scratch, *sines = cosines + round_up(p->pairs, LANES);
    int64_t known = INT64_MAX;
    for (isize task = first_task; task < last_task; task++) {
        isize item = task / p->tokens, token = task % p->tokens, first_key = p->heads - 2 * p->kv_heads;
#define HEAD_OF(operand, head) matrix_of(&p->operand, &p->batch, item * p->heads + (head), buffers)
        for (isize head = 0; head < p->heads; head++) {
            int32_t position = position_at(HEAD_OF(positions, head), token);
            if (position != known) angles_of(known = position, turns, p->pairs, cosines, sines);
            int is_value = head >= first_key + p->kv_heads;
            Matrix x = from(HEAD_OF(x, head), token, 0), to;
            if (head < first_key) to = from(HEAD_OF(out, head), token, 0);
            else if (is_value) to = from(HEAD_OF(values, head - first_key - p->kv_heads), position, 0);
            else to = from(HEAD_OF(keys, head - first_key), position, 0);
            for (isize pair = 0; pair < p->pairs; pair += LANES) {
                isize left = p->pairs - pair;
                vec a = read_lanes(side_of(x, p, 0), 0, pair, left), b = read_lanes(side_of(x, p, 1), 0, pair, left);
                vec cosine = load(cosines + pair), sine = load(sines + pair);
                write_lanes(side_of(to, p, 0), 0, pair, left, is_value ? a : a * cosine - b * sine);
                write_lanes(side_of(to, p, 1), 0, pair, left, is_value ? b : b * cosine + a * sine);
            }
        }
    }
}

EXPORT int KERNEL(rope)(const Rope *p, Buffers buffers) {
    for (isize head = 0; p->kv_heads && head < p->batch.count; head++) {
        Matrix positions = matrix_of(&p->positions, &p->batch, head, buffers);
        for (isize token = 0; token < p->tokens; token++)
            if (position_at(positions, token) < 0 || position_at(positions, token) >= p->capacity) return OUT_OF_RANGE;
    }
    Tokens all = {p, buffers};
    isize threads = threads_for((double)p->batch.count * p->tokens * p->pairs);
    size_t scratch_bytes = 2 * round_up(p->pairs, LANES) * sizeof(real);
    return run_tasks(rope_task, &all, p->batch.count / p->heads * p->tokens, threads, scratch_bytes);
}
