// Some tens of rows of floats times packed weights. A panel then serves so little work that its decoding shows.
//
// So all of a is packed, and the weight is read as it lies: TILE_COLS columns from end to end, in laps, while the next
// are fetched. The first rows of a are multiplied as a lap is decoded, which keeps more of a core's units busy.
// That needs more registers than the narrowest vectors leave.
#pragma once

#include "unpacker.h"

#if VECTOR_BYTES > 16
enum { LAP = 128, COURSE = 4 * LAP, LEAD_ROWS = TILE_ROWS * 2 / 3, LAP_ROWS = 256, LAP_BYTES = 4 << 20 };

// The columns' codes and numbers over COURSE depths. Each has room for one spare vector.
typedef struct {
    real low[(COURSE / 4 + LANES) * TILE_COLS], high[(COURSE / 16 + LANES) * TILE_COLS];
    real numbers[(2 * COURSE / SMALLEST_GROUP + LANES) * TILE_COLS];
} Course;

static void turn_course(const Unpacker *u, Course *course, isize k, isize col, isize cols) {
    const Format *format = &u->plan.format;
    isize n = u->plan.product.n, depth = min(COURSE, u->plan.product.k - k), units = ceil_div(depth, UNIT);
    isize first_group = k / format->group, groups = (k + depth - 1) / format->group - first_group + 1;
    isize high_bits = format->bits - format->low_bits, per_group = format->shift ? 2 : 1;
    turn(course->low, u->low, n, k / UNIT * format->low_bits, units * format->low_bits, col, cols);
    if (high_bits) turn(course->high, u->high, n, k / UNIT * high_bits, units * high_bits, col, cols);
    turn(course->numbers, u->numbers, n, first_group * per_group, groups * per_group, col, cols);
}

// Decodes the lap from `k` on into `panel`, and adds its product with the first strip to `tile`.
INLINE void lead_lap(Kind kind, int shifted, const Unpacker *u, const Course *course, real *restrict panel, real *tile,
                     const real *strip, isize k, isize depth, uintptr_t ahead) {
    const Format *format = &u->plan.format;
    const int per_word = 4 * fields_of(kind), pitch = (1 + shifted) * TILE_COLS;
    const real *numbers = course->numbers + (k / format->group - k / COURSE * COURSE / format->group) * pitch;
    size_t line = 0, word = k % COURSE / per_word;
    vec sums[LEAD_ROWS][TILE_VECTORS] = {0};
    for (isize end = format->group - k % format->group; line < depth; end += format->group, numbers += pitch) {
        vec zeros[TILE_VECTORS], offsets[TILE_VECTORS];
        UNROLL for (int j = 0; j < TILE_VECTORS * shifted; j++) {
            vec shift = shift_for_levels(format, load(numbers + j * LANES), load(numbers + TILE_COLS + j * LANES));
            zeros[j] = format->shift == ZEROS ? shift : splat(0), offsets[j] = format->shift == ZEROS ? splat(0) : shift;
        }
        NO_UNROLL for (size_t last = min(end, depth); line < last; line += per_word, word++) {
            const real *a = strip + line / LANES * LANES * TILE_ROWS + line % LANES;
            Codes codes[TILE_VECTORS];
            UNROLL for (int j = 0; j < TILE_VECTORS; j++)
                codes[j] = codes_across(kind, course->low + j * LANES, course->high + j * LANES, TILE_COLS, word);
            UNROLL for (int i = 0; i < 4 * TILE_COLS; i += CACHE_LINE, ahead += CACHE_LINE) prefetch(ahead);
            UNROLL for (int index = 0; index < per_word; index++) {
                vec weights[TILE_VECTORS];
                UNROLL for (int j = 0; j < TILE_VECTORS; j++) {
                    vec levels = real_levels(kind, &u->table, codes[j], index), scale = load(numbers + j * LANES);
                    weights[j] = shifted ? (levels + zeros[j]) * scale + offsets[j] : levels * scale;
                    store(panel + (line + index) * TILE_COLS + j * LANES, weights[j]);
                }
                UNROLL for (int i = 0; i < LEAD_ROWS; i++) {
                    vec factor = splat(a[(index / LANES * TILE_ROWS + i) * LANES + index % LANES]);
                    UNROLL for (int j = 0; j < TILE_VECTORS; j++) sums[i][j] += factor * weights[j];
                }
            }
        }
    }
    UNROLL for (int i = 0; i < LEAD_ROWS; i++) UNROLL for (int j = 0; j < TILE_VECTORS; j++) {
        real *place = tile + i * TILE_COLS + j * LANES;
        store(place, k ? load(place) + sums[i][j] : sums[i][j]);
    }
}

// Fetches the share of the next columns' rows that falls to the lap from `k` on.
INLINE void fetch_share(Matrix rows, isize col, isize k, isize total) {
    isize bytes = TILE_COLS * rows.row_step, share = bytes / ceil_div(total, LAP) + 1;
    uintptr_t start = (uintptr_t)at(rows, col, 0) + bytes + k / LAP * share;
    for (isize i = 0; i < share; i += CACHE_LINE) prefetch(start + i);
}

// The rows of the strip that starts at `row`. The last two share theirs evenly, since a very short one is slow.
INLINE isize strip_rows(isize row, isize m) {
    isize left = m - row;
    if (row == 0) return min(LEAD_ROWS, m);
    return left > TILE_ROWS && left < 2 * TILE_ROWS ? round_up(ceil_div(left, 2), ROW_UNIT) : min(left, TILE_ROWS);
}

INLINE isize strip_count(const Product *p) { return 1 + ceil_div(max(p->m - LEAD_ROWS, 0), TILE_ROWS); }
INLINE isize band_bytes(const Product *p) { return strip_count(p) * TILE_ROWS * round_up(p->k, LAP) * sizeof(real); }

static void lap_task(const void *context, isize first, isize last, char *scratch) {
    const Blocks *all = context;
    const Unpacker *u = (const Unpacker *)all->plan;
    const Format *format = &u->plan.format;
    const isize m = all->plan->m, total = all->plan->k, strips = strip_count(all->plan), strip_size = TILE_ROWS * LAP;
    real *decoded = (real *)scratch, *sums = decoded + LAP * TILE_COLS, *band = sums + strips * TILE_SIZE, *strip = band;
    const Matrix a = block_at(all, 0).a;
    // A word is decoded whole, so zeros must follow the last depth.
    __builtin_memset(band + total / LAP * strips * strip_size, 0, total % LAP ? strip_size * sizeof(real) : 0);
    for (isize k = 0; k < total; k += LAP)
        for (isize row = 0; row < m; row += strip_rows(row, m), strip += strip_size)
            pack_strip(strip, from(a, row, k), strip_rows(row, m), min(LAP, total - k));

    Course course;
    for (isize index = first; index < last; index++) {
        const Block block = block_at(all, index);
        const isize col = block.first_col;
        strip = band;
        for (isize k = 0; k < total; k += LAP) {
            const Panel panel = {(char *)decoded, WIDE, min(LAP, total - k), k > 0, 0};
            const uintptr_t ahead = (uintptr_t)at(u->low, col, 0) + TILE_COLS * (u->low.row_step + k / 8 * format->low_bits);
            if (k % COURSE == 0) turn_course(u, &course, k, col, block.cols);
            if (format->shift) WITH_KIND(*format, lead_lap(KIND, 1, u, &course, decoded, sums, strip, k, panel.depth, ahead))
            else WITH_KIND(*format, lead_lap(KIND, 0, u, &course, decoded, sums, strip, k, panel.depth, ahead))
            strip += strip_size;
            fetch_share(u->numbers, col, k, total);
            if (u->high.data) fetch_share(u->high, col, k, total);
            for (isize row = LEAD_ROWS; row < m; row += strip_rows(row, m), strip += strip_size)
                multiply_tile(strip_rows(row, m), sums + row * TILE_COLS, strip, &panel, (uintptr_t)decoded);
        }
        finish(&block, 0, 0, m, block.cols, sums, TILE_COLS);
    }
}

static int suits_laps(const Product *p) { return p->m <= LAP_ROWS && p->k <= LAP_BYTES && band_bytes(p) <= LAP_BYTES; }

static int run_laps(const Unpacker *u, Buffers buffers) {
    const Product *p = &u->plan.product;
    const Blocks all = {p, buffers, p->m, TILE_COLS};
    const isize bytes = (LAP * TILE_COLS + strip_count(p) * TILE_SIZE) * sizeof(real) + band_bytes(p);
    return run_blocks(lap_task, &all, product_threads(p), bytes);
}
#endif
