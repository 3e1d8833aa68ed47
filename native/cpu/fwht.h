// The Walsh-Hadamard transform of tiles that fit the cache. Each is read once and written once, so `x` may be `out`.
//
// A longer row comes as two plans: `rows` within its pieces, then `columns` across them.
#pragma once

#include "butterfly.h"
#include "matrix.h"
#include "pool.h"

// Rows in scratch are this much longer, which keeps those of one pass from all falling into one set of the cache.
enum { PADDING = CACHE_LINE / REAL_BYTES };

typedef struct {
    const Transform *plan;
    Buffers buffers;
    isize tile_rows;
} Tiles;

typedef struct {
    isize rows, first_row, order, streamed;
    Matrix x, before, after, out;
} Tile;

static Tile tile_at(const Tiles *all, isize index) {
    const Transform *p = all->plan;
    isize down = ceil_div(p->rows, all->tile_rows), row = index % down * all->tile_rows;
#define ROWS_OF(operand) from(matrix_of(&p->operand, &p->batch, index / down, all->buffers), row, 0)
    return (Tile){
        min(all->tile_rows, p->rows - row), row, p->order, p->streamed,
        ROWS_OF(x), ROWS_OF(before), ROWS_OF(after), ROWS_OF(out),
    };
}

static int run_tiles(Task task, const Tiles *all, isize scratch_elements) {
    const Transform *p = all->plan;
    isize threads = threads_for((double)p->batch.count * p->rows * p->n / 3);
    isize count = p->batch.count * ceil_div(p->rows, all->tile_rows);
    return run_tasks(task, all, count, threads, scratch_elements * sizeof(real));
}

// The signs for the next lanes. Across columns, one sign serves them all.
INLINE vec read_signs(Matrix signs, isize row, isize col, isize left) {
    return signs.col_step ? read_lanes(signs, row, col, left) : splat(read_lanes(signs, row, 0, 1)[0]);
}

// to = x ⊙ signs. Rows may be closer than a vector: the zeros after each are then overwritten by the next.
static void read_tile(real *to, isize pitch, Matrix x, Matrix signs, isize rows, isize cols) {
    if (!signs.data && pitch >= LANES) return gather(to, pitch, x, rows, cols);
    for (isize row = 0; row < rows; row++) {
        isize col = 0;
        real *line = to + row * pitch;
        const char *source = at(x, row, 0);
        if (signs.data && has_real_runs(signs) && has_runs(x)) {
            const real *factors = (real *)at(signs, row, 0);
            WITH_DTYPE(x.dtype, for (; col + LANES <= cols; col += LANES)
                store(line + col, load_as(source + col * size_of(DTYPE), DTYPE) * load(factors + col)))
        }
        for (; col < cols; col += LANES) {
            vec v = read_lanes(x, row, col, cols - col);
            store(line + col, signs.data ? v * read_signs(signs, row, col, cols - col) : v);
        }
    }
}

static void write_tile(Matrix out, Matrix signs, const real *data, isize pitch, isize rows, isize cols) {
    for (isize row = 0; row < rows; row++) {
        isize col = 0;
        const real *line = data + row * pitch;
        char *target = at(out, row, 0);
        if (!signs.data && has_runs(out))
            WITH_DTYPE(out.dtype, for (; col + LANES <= cols; col += LANES)
                store_as(target + col * size_of(DTYPE), DTYPE, load(line + col)))
        for (; col < cols; col += LANES) {
            vec v = load(line + col);
            write_lanes(out, row, col, cols - col, signs.data ? v * read_signs(signs, row, col, cols - col) : v);
        }
    }
}

// The place in natural order of coefficient k. It is linear over XOR.
INLINE isize natural_place(isize k, isize n, isize order) {
    if (order == NATURAL) return k;
    return __builtin_bitreverse32(order == DYADIC ? k : k ^ k >> 1) >> (32 - __builtin_ctzll(n));
}

// Where a long row's element lies in scratch, whose runs are padded.
INLINE isize padded(isize place) { return place + (size_t)place / FWHT_RUN * PADDING; }

// Stores a tile whose coefficients are in natural order in `data`, in the order wanted. n is at least 4.
static void write_ordered(const Tile *tile, const real *data, isize n) {
    Matrix out = tile->out, signs = tile->after;
    // Vectors lie along the axis that is contiguous in `out`.
    if (has_runs(flipped(out)) && !signs.data && tile->order != ZIGZAG && tile->rows % LANES == 0) {
        for (isize k = 0; k < n; k++)
            for (isize row = 0; row < tile->rows; row += LANES) {
                const real *first = data + row * n + natural_place(k, n, tile->order);
#define DOWN(i, _) first[i * n]
                store_as(at(out, row, k), out.dtype, (vec){EACH_LANE(DOWN, 0)});
            }
        return;
    }
    isize lanes[LANES];
    for (isize i = 0; i < LANES; i++) lanes[i] = natural_place(i % n, n, tile->order);
    for (isize row = 0; row < tile->rows; row++) {
        const real *line = data + row * n;
        isize turn = tile->order == ZIGZAG && (tile->first_row + row) % 2 ? n - 1 : 0;
        for (isize k = 0; k < n; k += LANES) {
            isize first = natural_place(k ^ turn, n, tile->order);
#define ALONG(i, place) line[place(first ^ lanes[i])]
            vec v = n > FWHT_RUN ? (vec){EACH_LANE(ALONG, padded)} : (vec){EACH_LANE(ALONG, )};
            write_lanes(out, row, k, n - k, signs.data ? v * read_signs(signs, row, k, n - k) : v);
        }
    }
}

// Copies whole cache lines past the caches, so that memory is not first asked for what they held.
static void stream(real *to, const real *from, isize count) {
    isize i = 0, line = CACHE_LINE / REAL_BYTES;
    for (; i < count && (uintptr_t)(to + i) % CACHE_LINE; i++) to[i] = from[i];
    for (; i + line <= count; i += line)
        UNROLL for (isize j = 0; j < line; j += LANES)
            __builtin_nontemporal_store(load(from + i + j), (vec *)(to + i + j));
    for (; i < count; i++) to[i] = from[i];
}

// Whether the rows follow one another, so that the tile is one long row.
INLINE int is_flat(Matrix m, isize rows, isize n) { return rows == 1 || m.row_step == n * m.col_step; }

// Rows that together are no longer than a run.
static void transform_rows(const Tile *tile, isize n, real scale, real *data) {
    isize rows = tile->rows, count = rows * n, whole = count % LANES == 0;
    int flat_x = is_flat(tile->x, rows, n) && (rows == 1 || !tile->before.data);
    int flat_out = is_flat(tile->out, rows, n) && (rows == 1 || !tile->after.data);
    // The first pass reads x itself, and the last writes out itself, where nothing has to be converted.
    int direct_x = flat_x && whole && has_real_runs(tile->x) && !tile->before.data;
    int direct_out = flat_out && whole && has_real_runs(tile->out) && !tile->after.data && tile->order == NATURAL;
    int streams = direct_out && tile->streamed;
    real *result = direct_out && !streams ? (real *)tile->out.data : data;

    isize first = n <= 2 * RADIX * LANES ? n : RADIX * LANES;
    Fetch fetch = {
        (uintptr_t)tile->x.data + rows * tile->x.row_step,
        streams ? (uintptr_t)data : (uintptr_t)tile->out.data + rows * tile->out.row_step,
        ceil_div(LANES * size_of(tile->x.dtype), 1 + passes_between(first, n)),
    };
    if (!direct_x) read_tile(data, n, tile->x, tile->before, flat_x ? 1 : rows, flat_x ? count : n);
    const real *source = direct_x ? (real *)tile->x.data : data;
    if (first == n) {
        first_pass(result, source, round_up(count, LANES), n, scale, &fetch);
    } else {
        first_pass(data, source, count, first, 1, &fetch);
        later_passes(result, data, count, first, n, scale, &fetch);
    }
    if (tile->order != NATURAL) write_ordered(tile, data, n);
    else if (streams) stream((real *)tile->out.data, data, count);
    else if (!direct_out) write_tile(tile->out, tile->after, data, n, flat_out ? 1 : rows, flat_out ? count : n);
}

// A row of several runs. Each is finished in the first cache, and they are then combined as columns.
static void transform_long_row(const Tile *tile, isize n, real scale, real *scratch) {
    int direct_x = has_real_runs(tile->x) && !tile->before.data;
    int direct_out = has_real_runs(tile->out) && !tile->after.data && tile->order == NATURAL;
    Rows data = {scratch, FWHT_RUN + PADDING};
    isize runs = n / FWHT_RUN, first = RADIX * LANES, size = size_of(tile->x.dtype);
    Fetch fetch = {(uintptr_t)tile->x.data + FWHT_RUN * size, (uintptr_t)tile->out.data,
                   ceil_div(LANES * size, 1 + passes_between(first, FWHT_RUN))};
    for (isize run = 0; run < runs; run++) {
        isize start = run * FWHT_RUN;
        real *part = data.data + run * data.pitch;
        if (!direct_x) read_tile(part, FWHT_RUN, from(tile->x, 0, start), from(tile->before, 0, start), 1, FWHT_RUN);
        first_pass(part, direct_x ? (real *)tile->x.data + start : part, FWHT_RUN, first, 1, &fetch);
        later_passes(part, part, FWHT_RUN, first, FWHT_RUN, 1, &fetch);
    }
    cross_passes(direct_out ? (Rows){(real *)tile->out.data, FWHT_RUN} : data, data, data, runs, FWHT_RUN, scale);
    if (tile->order != NATURAL) return write_ordered(tile, scratch, n);
    for (isize run = 0, start = 0; run < runs && !direct_out; run++, start += FWHT_RUN)
        write_tile(from(tile->out, 0, start), from(tile->after, 0, start), scratch + run * data.pitch, 0, 1, FWHT_RUN);
}

static void rows_task(const void *context, isize first, isize last, char *scratch) {
    const Tiles *all = context;
    for (isize index = first; index < last; index++) {
        Tile tile = tile_at(all, index);
        if (all->plan->n > FWHT_RUN) transform_long_row(&tile, all->plan->n, all->plan->scale, (real *)scratch);
        else transform_rows(&tile, all->plan->n, all->plan->scale, (real *)scratch);
    }
#ifdef __x86_64__
    // Streamed stores are not ordered with the one that says the task is done.
    __builtin_ia32_sfence();
#endif
}

// Vectors lie along the transform. n is at most FWHT_TILE.
EXPORT int KERNEL(rows)(const Transform *plan, Buffers buffers) {
    Tiles all = {plan, buffers, max(1, FWHT_RUN / plan->n)};
    return run_tiles(rows_task, &all, all.tile_rows * plan->n + LANES + plan->n / FWHT_RUN * PADDING);
}

// Each column of `x` is one transform. `data` holds n rows.
static void transform_columns(Tile tile, isize n, real scale, Rows data) {
    Matrix x = flipped(tile.x), out = flipped(tile.out);
    isize cols = tile.rows, width = round_up(cols, LANES);
    int direct_x = cols == width && has_real_runs(x) && !tile.before.data;
    int direct_out = cols == width && has_real_runs(out) && !tile.after.data && tile.order == NATURAL;
    Rows source = direct_x ? (Rows){(real *)x.data, x.row_step / REAL_BYTES} : data;
    Rows result = direct_out ? (Rows){(real *)out.data, out.row_step / REAL_BYTES} : data;
    if (!direct_x) read_tile(data.data, data.pitch, x, flipped(tile.before), n, cols);
    cross_passes(result, data, source, n, width, scale);
    for (isize k = 0; k < n && !direct_out; k++) {
        const real *line = data.data + natural_place(k, n, tile.order) * data.pitch;
        write_tile(from(out, k, 0), from(flipped(tile.after), k, 0), line, 0, 1, cols);
    }
}

static void columns_task(const void *context, isize first, isize last, char *scratch) {
    const Tiles *all = context;
    Rows data = {(real *)scratch, all->tile_rows + PADDING};
    for (isize index = first; index < last; index++)
        transform_columns(tile_at(all, index), all->plan->n, all->plan->scale, data);
}

// Vectors lie across neighbouring transforms. n is at least 2, and the order is not ZIGZAG.
EXPORT int KERNEL(columns)(const Transform *plan, Buffers buffers) {
    isize width = LANES;
    while (width < plan->rows && width < COLUMNS_WIDTH && 2 * width * plan->n <= COLUMNS_TILE) width *= 2;
    Tiles all = {plan, buffers, width};
    return run_tiles(columns_task, &all, (width + PADDING) * plan->n);
}
