// Attention without storing the scores. A row is one query of one head. The rows of all the heads that share keys are
// taken together, query by query, and a task does a band of them over one tile of keys after another.
#pragma once

#include "activation.h"
#include "matrix.h"
#include "pool.h"

enum { ATTENTION_KEYS = 64, ATTENTION_BAND = 96, ATTENTION_ROWS = 4, ATTENTION_COLS = 2 * LANES };

typedef struct {
    const Attention *plan;
    Buffers buffers;
    isize band, bands;
} Bands;

// c += a @ b, for `rows` rows of a. The columns are padded to ATTENTION_COLS.
INLINE void add_rows(int rows, real *c, isize c_pitch, const real *a, isize a_pitch, const real *b, isize depth,
                     isize cols) {
    for (isize col = 0; col < cols; col += ATTENTION_COLS) {
        vec sums[ATTENTION_ROWS][2] = {0};
        NO_UNROLL for (isize k = 0; k < depth; k++) {
            vec left = load(b + k * c_pitch + col), right = load(b + k * c_pitch + col + LANES);
            UNROLL for (int i = 0; i < rows; i++) {
                sums[i][0] += a[i * a_pitch + k] * left;
                sums[i][1] += a[i * a_pitch + k] * right;
            }
        }
        UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < 2; j++) {
            real *to = c + i * c_pitch + col + j * LANES;
            store(to, load(to) + sums[i][j]);
        }
    }
}

// b has the pitch of c.
NO_INLINE void add_product(isize rows, real *c, isize c_pitch, const real *a, isize a_pitch, const real *b, isize depth,
                           isize cols) {
    switch (rows) {
    case 1: return add_rows(1, c, c_pitch, a, a_pitch, b, depth, cols);
    case 2: return add_rows(2, c, c_pitch, a, a_pitch, b, depth, cols);
    case 3: return add_rows(3, c, c_pitch, a, a_pitch, b, depth, cols);
    default: return add_rows(ATTENTION_ROWS, c, c_pitch, a, a_pitch, b, depth, cols);
    }
}

INLINE void clear(real *to, isize count) {
    for (isize i = 0; i < count; i += LANES) store(to + i, splat(0));
}

// One row's softmax so far: a weight is exp(score - largest).
typedef struct {
    real largest, total;
    isize seen;
    Matrix mask;
} Softmax;

// Turns a row's products with `count` keys from `first` on into weights, and shrinks its sums if the largest grew.
static void weigh(Softmax *row, real *scores, isize first, isize count, real scale, real *sums, isize pitch) {
#define INDEX(i, s) i
    const vec hidden = splat(-__builtin_inf()), lanes = {EACH_LANE(INDEX, 0)};
    isize seen = min(row->seen - first, count);
    vec tops = splat(row->largest);
    for (isize key = 0; key < count; key += LANES) {
        vec score = load(scores + key) * scale;
        if (row->mask.data && row->mask.dtype == BOOL8) {
            for (isize i = 0; i < min(LANES, seen - key); i++)
                if (!*at(row->mask, 0, first + key + i)) score[i] = hidden[0];
        } else if (row->mask.data && key < seen) {
            vec added = read_lanes(row->mask, 0, first + key, seen - key);
            score = choose(added == hidden, hidden, score + added);
        }
        score = choose(lanes < (real)(seen - key), score, hidden);
        store(scores + key, score);
        tops = choose(score > tops, score, tops);
    }
#define LARGER_PARTNER(s) tops = choose(PARTNERS(tops, s) > tops, PARTNERS(tops, s), tops);
    EACH_DISTANCE(LARGER_PARTNER)

    vec added = splat(0);
    for (isize key = 0; key < count; key += LANES) {
        vec below = tops - load(scores + key), weight = choose(below == below, decay(below), below);
        store(scores + key, weight);
        added += weight;
    }
    if (tops[0] > row->largest) {
        vec shrink = decay(tops - row->largest);
        for (isize col = 0; col < pitch; col += LANES) store(sums + col, load(sums + col) * shrink);
        row->total *= shrink[0];
        row->largest = tops[0];
    }
    row->total += sum_lanes(added);
}

static isize length_of(const Attention *p, isize item, Buffers buffers) {
    Matrix length = matrix_of(&p->length, &p->batch, item * p->members, buffers);
    return length.data ? *(const int32_t *)length.data : p->keys;
}

static void attention_task(const void *context, isize first_task, isize last_task, char *scratch) {
    const Bands *all = context;
    const Attention *p = all->plan;
    const isize q_pitch = round_up(p->width, LANES), pitch = round_up(p->value_width, ATTENTION_COLS);
    real *queries = (real *)scratch, *sums = queries + all->band * q_pitch, *keys = sums + all->band * pitch;
    real *values = keys + p->width * ATTENTION_KEYS, *scores = values + ATTENTION_KEYS * pitch;
    // No load fills the columns of padding, and what they held could be slow to compute with.
    clear(keys, (p->width + pitch) * ATTENTION_KEYS);

    for (isize task = first_task; task < last_task; task++) {
        // The last queries see the most keys, so they start first.
        isize item = task / all->bands, first_row = (all->bands - 1 - task % all->bands) * all->band;
        isize rows = min(all->band, p->members * p->queries - first_row), length = length_of(p, item, all->buffers);
#define ROW_OF(operand, i) \
    from(matrix_of(&p->operand, &p->batch, item * p->members + (i) % p->members, all->buffers), (i) / p->members, 0)
        Matrix k = ROW_OF(k, 0), v = ROW_OF(v, 0);
        Softmax softmax[ATTENTION_BAND];
        for (isize i = 0; i < rows; i++) {
            isize later = p->queries - 1 - (first_row + i) / p->members;
            real lowest = REAL_BYTES == 4 ? -__FLT_MAX__ : -__DBL_MAX__;
            softmax[i] = (Softmax){lowest, 0, length - p->causal * later, ROW_OF(mask, first_row + i)};
            gather(queries + i * q_pitch, 0, ROW_OF(q, first_row + i), 1, p->width);
        }
        clear(sums, rows * pitch);

        for (isize first = 0, end = softmax[rows - 1].seen; first < end; first += ATTENTION_KEYS) {
            isize held = min(end - first, ATTENTION_KEYS);
            gather(keys, ATTENTION_KEYS, flipped(from(k, first, 0)), p->width, held);
            gather(values, pitch, from(v, first, 0), held, p->value_width);
            for (isize row = 0; row < rows; row += ATTENTION_ROWS) {
                isize some = min(rows - row, ATTENTION_ROWS), count = min(softmax[row + some - 1].seen - first, held);
                if (count <= 0) continue;
                clear(scores, some * ATTENTION_KEYS);
                add_product(some, scores, ATTENTION_KEYS, queries + row * q_pitch, q_pitch, keys, p->width, count);
                for (isize i = 0; i < some; i++) {
                    real *own_sums = sums + (row + i) * pitch;
                    weigh(&softmax[row + i], scores + i * ATTENTION_KEYS, first, count, p->scale, own_sums, pitch);
                }
                add_product(some, sums + row * pitch, pitch, scores, ATTENTION_KEYS, values, count, pitch);
            }
        }

        for (isize i = 0; i < rows; i++) {
            Matrix out = ROW_OF(out, first_row + i);
            // A query that sees nothing has sums of 0.
            real total = softmax[i].total == 0 ? 1 : softmax[i].total;
            for (isize col = 0; col < p->value_width; col += LANES)
                write_lanes(out, 0, col, p->value_width - col, load(sums + i * pitch + col) / total);
        }
    }
}

EXPORT int KERNEL(attention)(const Attention *p, Buffers buffers) {
    isize items = p->batch.count / p->members, rows = p->members * p->queries;
    double keys = 0;
    for (isize item = 0; item < items; item++) {
        isize length = length_of(p, item, buffers);
        if (length < 0 || length > p->keys) return OUT_OF_RANGE;
        keys += length;
    }
    // A core does some 25 multiply-adds in a nanosecond here, and converts some 8 elements.
    isize threads = threads_for(keys * (p->width + p->value_width) * (rows / 25.0 + 0.125));
    isize band = min(ceil_div(rows, ceil_div(threads, items)), ATTENTION_BAND);
    Bands all = {p, buffers, band, ceil_div(rows, band)};
    isize widths = round_up(p->width, LANES) + round_up(p->value_width, ATTENTION_COLS);
    size_t reals = (band + ATTENTION_KEYS) * widths + ATTENTION_ROWS * ATTENTION_KEYS;
    return run_tasks(attention_task, &all, items * all.bands, threads, reals * sizeof(real));
}
