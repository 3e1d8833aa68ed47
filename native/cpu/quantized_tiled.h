// Many rows of floats times packed weights: the tiled product, on panels that are decoded once for a block of rows.
#pragma once

#include "quantized_laps.h"
#include "unpacker.h"

// A panel's share of a weight, turned so that each of its columns has a lane. Each has room for one spare vector.
typedef struct {
    real low[(TILE_DEPTH / 4 + LANES) * TILE_COLS], high[(TILE_DEPTH / 16 + LANES) * TILE_COLS];
    // The low words of the next panel, which may lie outside the weight.
    uintptr_t next;
    real numbers[(2 * TILE_DEPTH / SMALLEST_GROUP + LANES) * TILE_COLS];
} Turned;

// Fetches `count` elements, from `first` on, of the next panel's rows.
INLINE void fetch_next(Matrix rows, isize first, isize count, isize col) {
    for (isize j = col + TILE_COLS; j < col + 2 * TILE_COLS; j++) {
        uintptr_t start = (uintptr_t)rows.data + j * rows.row_step + first * rows.col_step;
        for (uintptr_t line = start & -CACHE_LINE; line < start + count * rows.col_step; line += CACHE_LINE)
            prefetch(line);
    }
}

INLINE void decode_lines(Kind kind, int shifted, const Unpacker *u, real *panel, const Turned *turned, isize k,
                         isize depth) {
    const Format *format = &u->plan.format;
    const int per_word = 4 * fields_of(kind);
    // A stride of more than a vector reaches the last cache line of a row that starts within one.
    const isize row_bytes = u->low.row_step, stride = VECTOR_BYTES * 3 / 2;
    const real *numbers = turned->numbers;
    for (isize top = 0, end = format->group - k % format->group; top < depth; top = end, end += format->group) {
        NO_UNROLL for (int j = 0; j < TILE_COLS; j += LANES) {
            vec scale = load(numbers + j), shift = {0};
            if (shifted) shift = shift_for_levels(format, scale, load(numbers + TILE_COLS + j));
            // With a branch in their place, zero points and offsets would each need a loop.
            vec zero = format->shift == ZEROS ? shift : splat(0), offset = format->shift == ZEROS ? splat(0) : shift;
            NO_UNROLL for (size_t line = top, last = min(end, depth); line < last; line += per_word) {
                size_t word = line / per_word;
                // Fetched in one burst, the next panel's words would hold up this one's.
                prefetch(turned->next + (j + word % LANES) * row_bytes + word / LANES * stride);
                Codes codes = codes_across(kind, turned->low + j, turned->high + j, TILE_COLS, word);
                real *to = panel + line * TILE_COLS + j;
                UNROLL for (int index = 0; index < per_word; index++) {
                    vec levels = real_levels(kind, &u->table, codes, index);
                    store(to + index * TILE_COLS, shifted ? (levels + zero) * scale + offset : levels * scale);
                }
            }
        }
        numbers += (1 + shifted) * TILE_COLS;
    }
}

// Writes the lines of whole words, so a ragged depth needs room to spare.
static void decode_panel(const Unpacker *u, real *panel, isize k, isize depth, isize col, isize cols) {
    _Static_assert(TILE_DEPTH % UNIT == 0, "a panel starts on a whole unit");
    const Format *format = &u->plan.format;
    isize n = u->plan.product.n, units = ceil_div(depth, UNIT), per_group = format->shift ? 2 : 1;
    isize first_group = k / format->group, groups = (k + depth - 1) / format->group - first_group + 1;
    isize high_bits = format->bits - format->low_bits;
    Turned turned;
    turn(turned.low, u->low, n, k / UNIT * format->low_bits, units * format->low_bits, col, cols);
    if (high_bits) turn(turned.high, u->high, n, k / UNIT * high_bits, units * high_bits, col, cols);
    turn(turned.numbers, u->numbers, n, first_group * per_group, groups * per_group, col, cols);
    turned.next = (uintptr_t)at(u->low, col, k / UNIT * format->low_bits) + TILE_COLS * u->low.row_step;
    if (format->shift) WITH_KIND(*format, decode_lines(KIND, 1, u, panel, &turned, k, depth))
    else WITH_KIND(*format, decode_lines(KIND, 0, u, panel, &turned, k, depth))
    if (high_bits) fetch_next(u->high, k / UNIT * high_bits, units * high_bits, col);
    fetch_next(u->numbers, first_group * per_group, groups * per_group, col);
}

NO_INLINE void decode_ragged_panel(const Unpacker *u, real *panel, isize k, isize depth, isize col, isize cols) {
    real whole[TILE_DEPTH * TILE_COLS];
    decode_panel(u, whole, k, depth, col, cols);
    __builtin_memcpy(panel, whole, depth * TILE_COLS * sizeof(real));
}

static void unpack_panel(const Blocks *all, real *panel, isize k, isize depth, isize col, isize cols) {
    const Unpacker *unpacker = (const Unpacker *)all->plan;
    if (depth % SMALLEST_GROUP) decode_ragged_panel(unpacker, panel, k, depth, col, cols);
    else decode_panel(unpacker, panel, k, depth, col, cols);
}

EXPORT int KERNEL(quantized_tiled)(const QuantizedProduct *plan, Buffers buffers) {
    const Batch *batch = &plan->product.batch;
    Unpacker unpacker = {
        *plan,
        table_of(&plan->format),
        matrix_of(&plan->codes, batch, 0, buffers),
        matrix_of(&plan->high_codes, batch, 0, buffers),
        matrix_of(&plan->scales, batch, 0, buffers),
    };
#if VECTOR_BYTES > 16
    if (suits_laps(&plan->product)) return run_laps(&unpacker, buffers);
#endif
    return run_tiled(&unpacker.plan.product, buffers, NULL, unpack_panel);
}
