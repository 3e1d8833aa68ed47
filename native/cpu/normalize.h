// softmax, layer_norm and rms_norm. Each row is read from memory once, and stays in the cache for its other passes.
// Rows of another dtype or with gaps go through a tile of scratch memory.
#pragma once

#include <float.h>

#include "activation.h"
#include "matrix.h"
#include "pool.h"

#if REAL_BYTES == 4
static const real SMALLEST_REAL = FLT_MIN, LARGEST_REAL = FLT_MAX;
#else
static const real SMALLEST_REAL = DBL_MIN, LARGEST_REAL = DBL_MAX;
#endif

enum {
    // Sums in flight, which hide the time that an addition takes.
    CHAINS = 4,
    // A sum moves on to a wider one after this many elements, which keeps the rounding of a long row small.
    SUM_BLOCK = 32 * CHAINS * LANES,
    // Exponentials are 2^LIFT times too large until they are divided by their sum, so that subnormal results are kept.
    LIFT = 64,
    // The elements of a tile whose rows lie one after another, and the most of one whose rows lie side by side.
    NORMALIZE_TILE = 16384 / REAL_BYTES,
    NORMALIZE_WIDE_TILE = 1048576 / REAL_BYTES,
    // A strip of columns: its most vectors across, its most rows, the vectors fetched ahead, and the rows in one sum.
    STRIP_VECTORS = 16,
    LONGEST_STRIP = 1 << 15,
    STRIP_AHEAD = 64,
    STRIP_SUM_BLOCK = 128,
};

// What a pass adds up, for each element x.
enum { TERM_NAN_COUNT, TERM_EXPONENTIAL, TERM_CENTRED, TERM_SQUARE };

// A row is whole vectors up to `whole`, and then a last one at `last`, which overlaps them unless the row is shorter.
// A row shorter than a vector must have room for one.
typedef struct {
    const real *x, *weight, *bias;
    real *out;
    isize n, whole, last;
    mask fresh, inside;  // The lanes of the last vector that no other has, and those that are in the row.
    uintptr_t ahead;     // The next row, to be fetched while this one is in work.
} Line;

INLINE Line line_of(isize n) {
    Line line = {.n = n, .whole = (n - 1) / LANES * LANES, .last = max(n - LANES, 0)};
    mask lanes = {EACH_LANE(PARTNER, 0)};
    line.inside = lanes < (real_bits)min(n, LANES);
    line.fresh = line.inside & (lanes >= (real_bits)(line.whole - line.last));
    return line;
}

typedef struct {
    real low, high;
    double sum;
} Totals;

INLINE vec lanewise_max(vec a, vec b) { return choose(a > b, a, b); }
INLINE vec lanewise_min(vec a, vec b) { return choose(a < b, a, b); }

INLINE real max_lanes(vec v) {
#define MAX_OF_PARTNERS(s) v = lanewise_max(v, PARTNERS(v, s));
    EACH_DISTANCE(MAX_OF_PARTNERS)
    return v[0];
}

INLINE vec term_of(int term, vec x, real scale, real centre) {
    if (term == TERM_NAN_COUNT) return (vec)((x != x) & (mask)splat(1));
    if (term == TERM_EXPONENTIAL) return lifted_decay(centre - x, LIFT);
    vec centred = x * scale - centre;
    return term == TERM_SQUARE ? centred * centred : centred;
}

// One pass over a row. It is inlined, so the totals that a caller leaves unused cost nothing.
// Exponentials are also stored in `out`. The extremes mean nothing if the row has a NaN.
INLINE Totals scan_line(const Line *line, int term, real scale, real centre) {
    const real *x = line->x;
    real *out = line->out;
    vec end = load(x + line->last), end_terms = term_of(term, end, scale, centre);
    vec lows[CHAINS], highs[CHAINS], sums[CHAINS] = {choose(line->fresh, end_terms, splat(0))};
    UNROLL for (int i = 0; i < CHAINS; i++) lows[i] = highs[i] = choose(line->inside, end, splat(x[0]));
#define SCAN_VECTOR(chain, col)                                                             \
    {                                                                                       \
        vec v = load(x + col), terms = term_of(term, v, scale, centre);                     \
        lows[chain] = lanewise_min(lows[chain], v);                                         \
        highs[chain] = lanewise_max(highs[chain], v);                                       \
        sums[chain] += terms;                                                               \
        if (term == TERM_EXPONENTIAL) store(out + col, terms);                              \
        if (term == TERM_EXPONENTIAL) prefetch(ahead + (col) * REAL_BYTES);                 \
    }
    uintptr_t ahead = line->ahead;
    double sum = 0;
    isize col = 0;
    do {
        isize stop = min(col + SUM_BLOCK, line->whole);
        for (; col + CHAINS * LANES <= stop; col += CHAINS * LANES)
            UNROLL for (int i = 0; i < CHAINS; i++) SCAN_VECTOR(i, col + i * LANES)
        NO_UNROLL for (; col < stop; col += LANES) SCAN_VECTOR(0, col)
        sum += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
        UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = splat(0);
    } while (col < line->whole);
    if (term == TERM_EXPONENTIAL) store(out + line->last, end_terms);
    vec low = lanewise_min(lanewise_min(lows[0], lows[1]), lanewise_min(lows[2], lows[3]));
    vec high = lanewise_max(lanewise_max(highs[0], highs[1]), lanewise_max(highs[2], highs[3]));
    return (Totals){-max_lanes(-low), max_lanes(high), sum};
}

INLINE vec finished_at(const Line *line, const real *x, isize col, real scale, real centre, real factor) {
    vec y = (load(x + col) * scale - centre) * factor;
    if (line->weight) y *= load(line->weight + col);
    return line->bias ? y + load(line->bias + col) : y;
}

// out = (x · scale - centre) · factor · weight + bias. The last vector is read first, so `x` may be `out`.
INLINE void write_line(Line line, const real *x, real scale, real centre, real factor) {
    vec end = finished_at(&line, x, line.last, scale, centre, factor);
#define WRITE_WHOLE_VECTORS                                                       \
    for (isize col = 0; col < line.whole; col += LANES) {                         \
        prefetch(line.ahead + col * REAL_BYTES);                                  \
        store(line.out + col, finished_at(&line, x, col, scale, centre, factor)); \
    }
    // In each of these copies, the compiler knows enough to drop the tests from the loop.
    if (line.weight && line.bias) WRITE_WHOLE_VECTORS
    else if (line.weight) WRITE_WHOLE_VECTORS
    else WRITE_WHOLE_VECTORS
    store(line.out + line.last, end);
}

INLINE void softmax_line(const Line *line) {
    Totals range = scan_line(line, TERM_NAN_COUNT, 1, 0);
    // The lower bound keeps a row of -inf from becoming NaN. Only such a row has a sum of 0.
    real sum = scan_line(line, TERM_EXPONENTIAL, 1, range.high > -LARGEST_REAL ? range.high : -LARGEST_REAL).sum;
    int invalid = range.sum > 0 || range.high > LARGEST_REAL;
    real factor = 1 / (sum > 0 ? sum : 1);
    write_line(*line, line->out, 1, 0, invalid ? __builtin_nan("") : factor);
}

// The power of two that brings `peak` near 1. It is 1 wherever no square can overflow, and none that matters can vanish.
INLINE real scale_for(real peak) {
    if (peak > 0x1p-30 && peak < 0x1p30) return 1;
    real_bits exponent = ((mask)splat(peak))[0] >> MANTISSA_BITS;
    real_bits inverse = 2 * EXPONENT_BIAS - min(max(exponent, 1), 2 * EXPONENT_BIAS - 1);
    return ((vec)((mask){0} + (inverse << MANTISSA_BITS)))[0];
}

// A NaN in the row reaches the result through the sum of squares.
INLINE void norm_line(const Line *line, int centres, real root_eps) {
    int term = centres ? TERM_CENTRED : TERM_SQUARE;
    Totals first = scan_line(line, term, 1, 0);
    real peak = first.high > -first.low ? first.high : -first.low;
    real scale = peak <= LARGEST_REAL ? scale_for(peak > root_eps ? peak : root_eps) : __builtin_nan("");
    real mean = (scale == 1 ? first.sum : scan_line(line, term, scale, 0).sum) / line->n;
    real centre = 0, mean_square = mean;
    if (centres) {
        centre = mean < first.low * scale ? first.low * scale : mean > first.high * scale ? first.high * scale : mean;
        mean_square = scan_line(line, TERM_SQUARE, scale, centre).sum / line->n;
    }
    real spread = mean_square + (root_eps * scale) * (root_eps * scale);
    real deviation = __builtin_elementwise_sqrt(spread < SMALLEST_REAL ? SMALLEST_REAL : spread);
    write_line(*line, line->x, scale, centre, 1 / deviation);
}

// The reverse of `gather`.
static void scatter_lines(Matrix m, const real *data, isize pitch, isize rows, isize cols) {
    isize row = 0, whole = cols / LANES * LANES;
    for (; !has_runs(m) && has_runs(flipped(m)) && row + LANES <= rows; row += LANES) {
        for (isize col = 0; col < cols; col += LANES) {
            vec block[LANES];
            UNROLL for (int i = 0; i < LANES; i++) block[i] = load(data + (row + i) * pitch + col);
            transpose(block);
            WITH_DTYPE(m.dtype, UNROLL for (int i = 0; i < LANES; i++)
                if (col + i < cols) store_as(at(m, row, col + i), DTYPE, block[i]))
        }
    }
    for (; row < rows; row++) {
        isize col = 0;
        const real *line = data + row * pitch;
        char *target = at(m, row, 0);
        if (has_runs(m))
            WITH_DTYPE(m.dtype, for (; col < whole; col += LANES)
                store_as(target + col * size_of(DTYPE), DTYPE, load(line + col)))
        for (; col < cols; col += LANES) write_lanes(m, row, col, cols - col, load(line + col));
    }
}

typedef struct {
    const Normalization *plan;
    Buffers buffers;
    isize tile_rows, pitch;
} NormalizeJob;

// Whether the kernel can work on the operand's rows where they lie.
INLINE int is_direct(const Operand *operand, isize n) {
    return operand->slot < 0 || (operand->dtype == WIDE && operand->col_step == 1 && n >= LANES);
}

// The weight or the bias, which all rows share. If it needs a copy, that is taken from `*spare`.
static const real *shared_line(const NormalizeJob *job, const Operand *operand, real **spare) {
    Matrix m = matrix_of(operand, &job->plan->batch, 0, job->buffers);
    if (is_direct(operand, job->plan->n)) return (const real *)m.data;
    real *copy = *spare;
    *spare += job->pitch;
    gather(copy, job->pitch, m, 1, job->plan->n);
    return copy;
}

static void normalize_task(const void *context, isize first, isize last, char *scratch) {
    const NormalizeJob *job = context;
    const Normalization *p = job->plan;
    isize n = p->n, pitch = job->pitch, down = ceil_div(p->rows, job->tile_rows);
    int direct_x = is_direct(&p->x, n), direct_out = is_direct(&p->out, n);
    real *tile = (real *)scratch;

    Line line = line_of(n);
    line.weight = shared_line(job, &p->weight, &tile);
    line.bias = shared_line(job, &p->bias, &tile);

    for (isize index = first; index < last; index++) {
        isize start = index % down * job->tile_rows, rows = min(job->tile_rows, p->rows - start);
        Matrix x = from(matrix_of(&p->x, &p->batch, index / down, job->buffers), start, 0);
        Matrix out = from(matrix_of(&p->out, &p->batch, index / down, job->buffers), start, 0);
        if (!direct_x) gather(tile, pitch, x, rows, n);
        for (isize row = 0; row < rows; row++) {
            line.x = direct_x ? (real *)at(x, row, 0) : tile + row * pitch;
            line.out = direct_out ? (real *)at(out, row, 0) : tile + row * pitch;
            line.ahead = (uintptr_t)line.x + (direct_x ? x.row_step : 0);
            if (p->op == SOFTMAX) softmax_line(&line);
            else if (p->op == LAYER_NORM) norm_line(&line, 1, p->root_eps);
            else norm_line(&line, 0, p->root_eps);
        }
        if (!direct_out) scatter_lines(out, tile, pitch, rows, n);
    }
}

// The softmax of each column, for up to STRIP_VECTORS vectors of them. `tile` holds n rows, `pitch` apart.
static void softmax_strip(Matrix x, Matrix out, isize n, isize cols, real *tile, isize pitch) {
    isize vectors = ceil_div(cols, LANES), ahead = STRIP_AHEAD / vectors;
    vec highs[STRIP_VECTORS], totals[STRIP_VECTORS], sums[STRIP_VECTORS];
    mask invalid[STRIP_VECTORS];
    // Starting from a finite value keeps a column of -inf from becoming NaN. Only such a column has a sum of 0.
    for (isize i = 0; i < vectors; i++)
        highs[i] = splat(-LARGEST_REAL), totals[i] = sums[i] = splat(0), invalid[i] = (mask){0};
    for (isize row = 0; row < n; row++)
        for (isize i = 0; i < vectors; i++) {
            prefetch((uintptr_t)at(x, row, i * LANES) + ahead * x.row_step);
            vec v = read_lanes(x, row, i * LANES, cols - i * LANES);
            store(tile + row * pitch + i * LANES, v);
            highs[i] = lanewise_max(v, highs[i]);
            invalid[i] |= ~(v <= LARGEST_REAL);
        }
    for (isize row = 0; row < n; row++)
        for (isize i = 0; i < vectors; i++) {
            real *place = tile + row * pitch + i * LANES;
            vec terms = lifted_decay(highs[i] - load(place), LIFT);
            store(place, terms);
            sums[i] += terms;
            if (row % STRIP_SUM_BLOCK == 0) totals[i] += sums[i], sums[i] = splat(0);
        }
    for (isize i = 0; i < vectors; i++) {
        vec total = totals[i] + sums[i];
        totals[i] = choose(invalid[i], splat(__builtin_nan("")), 1 / choose(total > 0, total, splat(1)));
    }
    for (isize row = 0; row < n; row++)
        for (isize i = 0; i < vectors; i++) {
            prefetch((uintptr_t)at(out, row, i * LANES) + ahead * out.row_step);
            write_lanes(out, row, i * LANES, cols - i * LANES, load(tile + row * pitch + i * LANES) * totals[i]);
        }
}

static void strips_task(const void *context, isize first, isize last, char *scratch) {
    const NormalizeJob *job = context;
    const Normalization *p = job->plan;
    isize down = ceil_div(p->rows, job->tile_rows);
    for (isize index = first; index < last; index++) {
        isize start = index % down * job->tile_rows;
        Matrix x = flipped(from(matrix_of(&p->x, &p->batch, index / down, job->buffers), start, 0));
        Matrix out = flipped(from(matrix_of(&p->out, &p->batch, index / down, job->buffers), start, 0));
        softmax_strip(x, out, p->n, min(job->tile_rows, p->rows - start), (real *)scratch, job->pitch);
    }
}

// A softmax of rows that lie side by side needs no transposing: each lane of a vector takes one of them.
static int softmax_in_strips(const Normalization *plan, Buffers buffers, isize threads) {
    isize shared = ceil_div(plan->rows, LANES * ceil_div(threads, plan->batch.count));
    // A tile would like to stay in the cache, but not at the price of fewer than four cache lines from each row.
    isize cached = max(NORMALIZE_WIDE_TILE / 2 / plan->n, 4 * CACHE_LINE / REAL_BYTES) / LANES;
    isize width = LANES * min(min(shared, cached), STRIP_VECTORS);
    NormalizeJob job = {plan, buffers, width, width};
    isize count = plan->batch.count * ceil_div(plan->rows, width);
    return run_tasks(strips_task, &job, count, threads, plan->n * width * sizeof(real));
}

EXPORT int KERNEL(normalize)(const Normalization *plan, Buffers buffers) {
    isize threads = threads_for((double)plan->batch.count * plan->rows * (plan->n + 32) / 2);
    int side_by_side = plan->x.row_step == 1 && plan->out.row_step == 1 && plan->rows >= LANES / 2;
    if (plan->op == SOFTMAX && side_by_side && plan->n <= LONGEST_STRIP)
        return softmax_in_strips(plan, buffers, threads);
    // The extra cache line keeps the rows of a tile from all falling into one set of the cache.
    isize n = plan->n, pitch = round_up(n, LANES) + CACHE_LINE / REAL_BYTES;
    isize tile_rows = max(NORMALIZE_TILE / pitch, 1);
    if (magnitude(plan->x.row_step) < magnitude(plan->x.col_step) || plan->out.col_step != 1) {
        // Rows that lie side by side share their cache lines, so a tile takes several lines' worth.
        isize most = min(NORMALIZE_WIDE_TILE / pitch, 4 * CACHE_LINE / REAL_BYTES);
        // Fewer rows than a vector has lanes would move an element at a time, so they may outgrow the cache to be that many.
        tile_rows = most >= LANES ? most / LANES * LANES : pitch <= 8 * NORMALIZE_WIDE_TILE / LANES ? LANES : 1;
    }
    NormalizeJob job = {plan, buffers, min(tile_rows, plan->rows), pitch};
    isize lines = !is_direct(&plan->weight, n) + !is_direct(&plan->bias, n);
    if (!is_direct(&plan->x, n) || !is_direct(&plan->out, n)) lines += job.tile_rows;
    // A broadcast row can be longer than any memory.
    if ((double)lines * pitch * sizeof(real) > (double)(PTRDIFF_MAX / 2)) return OUT_OF_MEMORY;
    isize count = plan->batch.count * ceil_div(plan->rows, job.tile_rows);
    return run_tasks(normalize_task, &job, count, threads, lines * pitch * sizeof(real));
}
