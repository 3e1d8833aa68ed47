// Few rows of floats, or any number of rows of 8-bit codes, times packed weights where they lie.
//
// A step takes one register of words from each column. The rows of a are first arranged to match.
// A run is some steps in which no lane changes its group, so that its sums are scaled once.
#pragma once

#include "dot_bytes.h"
#include "product.h"

void *malloc(size_t);
void free(void *);

enum { CODE_ROWS = 4, CODE_COLS = 2, CODE_BLOCK_ROWS = 64, CODE_BLOCK_COLS = 256, CODE_BLOCK_BYTES = 128 << 10 };
// The most rows of floats in a tile of several columns. V8 would spill the sums of more.
#ifdef __wasm__
enum { WIDE_TILE_ROWS = 2 };
#else
enum { WIDE_TILE_ROWS = CODE_ROWS };
#endif
// So many steps cannot overflow an integer sum.
enum { LONGEST_RUN = 256 };
enum { LEAD_BYTES = 2048 };

// A column's last step may reach into the next columns, where it meets zeros of a. Those that would reach past the end
// of the plane, from `first_spare` on, are read from a padded copy.
typedef struct {
    Matrix columns;
    char *spare;
    isize first_spare;
} Plane;

// What precedes the inputs of each run in an arranged row. Floats have only the first.
enum { INPUT_SUM, INPUT_SCALE, UNBIAS, INTEGER_EXTRAS };

typedef struct {
    // For each run, the group of its first lane, and how far past that each lane's is.
    int32_t *first_group;
    mask *lane_groups;
    // Whether the lanes of any step lie in different groups.
    int mixed;
} Runs;

typedef struct {
    Blocks blocks;
    const Format *format;
    Table table;
    Matrix a, a_scales, numbers;
    Plane low, high;
    // A run is `run` steps long.
    isize steps, run, run_count, groups;
    Runs runs;
    // For each row of a, `pitch` vectors: each run's extras, then the inputs of its steps.
    vec *arranged;
    isize pitch;
} Stream;

INLINE const char *column_of(const Plane *plane, isize col) {
    isize spare = col - plane->first_spare;
    return spare < 0 ? at(plane->columns, col, 0) : plane->spare + spare * plane->columns.row_step;
}

// Each lane's number at a run, from a row that has one for each group.
INLINE vec lane_numbers(const Runs *runs, const real *row, isize run) {
    const real *first = row + runs->first_group[run];
#if VECTOR_BYTES == 64
    return __builtin_ia32_permvarsf512(load(first), runs->lane_groups[run]);
#elif VECTOR_BYTES == 32
    return __builtin_ia32_permvarsf256(load(first), runs->lane_groups[run]);
#else
#define OF_LANE(i, groups) first[groups[i]]
    return runs->mixed ? (vec){EACH_LANE(OF_LANE, runs->lane_groups[run])} : splat(*first);
#endif
}

INLINE void arrange_reals(int per_word, const Stream *s, isize row, real *line) {
    isize k = s->blocks.plan->k, done = round_up(k, LANES);
    gather(line, 0, from(s->a, row, 0), 1, k);
    __builtin_memset(line + done, 0, (s->steps * per_word * LANES - done) * sizeof(real));
    vec *to = s->arranged + row * s->pitch;
    for (isize step = 0; step < s->steps;) {
        vec *extras = to++, total = splat(0);
        for (isize end = min(step + s->run, s->steps); step < end; step++, line += per_word * LANES) {
            vec sum = splat(0);
#define OF_WORD(i, index) line[i * per_word + index]
            UNROLL for (int index = 0; index < per_word; index++) sum += *to++ = (vec){EACH_LANE(OF_WORD, index)};
            total += sum;
        }
        extras[INPUT_SUM] = total;
    }
}

INLINE void arrange_codes(Kind kind, const Stream *s, isize row, char *scratch) {
    const int fields = fields_of(kind);
    isize k = s->blocks.plan->k, length = s->steps * fields * VECTOR_BYTES;
    __builtin_memcpy(scratch, at(s->a, row, 0), k);
    __builtin_memset(scratch + k, 0, length - k);
    real *scales = (real *)(scratch + length);
    gather(scales, 0, from(s->a_scales, row, 0), 1, s->groups);
    const uint32_t *quads = (const uint32_t *)scratch;
    vec *to = s->arranged + row * s->pitch;
    for (isize run = 0, step = 0; run < s->run_count; run++) {
        vec *extras = to;
        to += INTEGER_EXTRAS;
        mask sum = {0};
        for (isize end = min(step + s->run, s->steps); step < end; step++) {
#define OF_FIELD(i, field) quads[i * fields + field]
            UNROLL for (int field = 0; field < fields; field++)
                sum += arrange_bytes(kind, to, field, (bytes)(words){EACH_LANE(OF_FIELD, field)});
            quads += fields * LANES, to += input_vectors(kind);
        }
        extras[INPUT_SUM] = __builtin_convertvector(sum, vec);
        extras[INPUT_SCALE] = lane_numbers(&s->runs, scales, run);
        extras[UNBIAS] = (vec)(sum * -bias_of(kind));
    }
}

static void arrange_task(const void *context, isize first, isize last, char *scratch) {
    const Stream *s = context;
    for (isize row = first; row < last; row++) {
        if (s->a_scales.data && uses_vnni()) WITH_KIND(*s->format, arrange_codes(with_vnni(KIND), s, row, scratch))
        else if (s->a_scales.data) WITH_KIND(*s->format, arrange_codes(KIND, s, row, scratch))
        else if (s->format->low_bits == 2) arrange_reals(16, s, row, (real *)scratch);
        else if (s->format->low_bits == 4) arrange_reals(8, s, row, (real *)scratch);
        else arrange_reals(4, s, row, (real *)scratch);
    }
}

// Some columns, with the numbers of their groups as floats.
typedef struct {
    isize first, count;
    real *scales, *shifts;
} Columns;

static void widen_numbers(const Stream *s, Columns *columns) {
    Matrix numbers = from(s->numbers, columns->first, 0);
    isize count = columns->count * s->groups;
    // A vector is read from each group's place on, so the last columns need the copy for its room.
    isize after = (s->blocks.plan->n - columns->first) * s->groups - count;
    if (!s->format->shift && numbers.dtype == FLOAT32 && after >= LANES) {
        columns->scales = columns->shifts = (real *)numbers.data;
        return;
    }
    if (!s->format->shift) return gather(columns->scales, 0, numbers, 1, count);
    for (isize i = 0; i < count; i += LANES) {
        isize left = 2 * (count - i);
        vec first = read_lanes(numbers, 0, 2 * i, left);
        vec second = left > LANES ? read_lanes(numbers, 0, 2 * i + LANES, left - LANES) : splat(0);
        vec scale = __builtin_shufflevector(first, second, EACH_LANE(ALTERNATE, 0));
        vec shift = __builtin_shufflevector(first, second, EACH_LANE(ALTERNATE, 1));
        store(columns->scales + i, scale);
        store(columns->shifts + i, shift_for_levels(s->format, scale, shift));
    }
}

// What a tile is compiled for. `run` is 0 where only the stream knows it. In a `plain` one, each run is a whole group
// with no shift.
typedef struct {
    int integer, rows, cols, run, plain;
} Shape;

// One column's sums of x · level within a run, for each row.
typedef struct {
    vec reals[CODE_ROWS];
    mask integers[CODE_ROWS];
} RunSums;

// A lone row of floats splits its sums, so that an addition need not wait for the one before.
INLINE int chains_of(Shape shape) { return shape.rows > 1 || shape.integer ? 1 : shape.run ? 2 : 4; }

INLINE void start_run(Shape shape, RunSums *sums, const vec *extras, isize pitch) {
    UNROLL for (int i = 0; i < shape.rows * chains_of(shape); i++) {
        // Adding to -0 changes nothing, so the compiler may start a sum with its first product.
        sums->reals[i] = splat(-0.0f);
        if (shape.integer) sums->integers[i] = (mask)extras[i * pitch + UNBIAS];
    }
}

INLINE void add_step(Kind kind, Shape shape, const Table *table, RunSums *sums, Codes codes, const vec *a,
                     isize pitch) {
    if (shape.integer) {
        UNROLL for (int i = 0; i < shape.rows; i++)
            sums->integers[i] = add_dot_levels(kind, table, sums->integers[i], codes, a + i * pitch);
        return;
    }
    UNROLL for (int index = 0; index < 4 * fields_of(kind); index++) {
        vec levels = real_levels(kind, table, codes, index);
        const int chain = index % chains_of(shape);
        UNROLL for (int i = 0; i < shape.rows; i++) sums->reals[i + chain] += a[i * pitch + index] * levels;
    }
}

INLINE vec run_sum(Shape shape, const RunSums *sums, int row) {
    if (shape.integer) return __builtin_convertvector(sums->integers[row], vec);
    vec sum = sums->reals[row];
    UNROLL for (int chain = 1; chain < chains_of(shape); chain++) sum += sums->reals[chain];
    return sum;
}

// The sums of one tile, from (row, col) on. The last of the columns stands in for any past it.
INLINE void code_tile(Kind kind, Shape shape, const Stream *s, const Columns *columns, real *results, isize row,
                      isize col) {
    const int integer = shape.integer, rows = shape.rows, cols = shape.cols;
    const int inputs = integer ? input_vectors(kind) : 4 * fields_of(kind);
    const int high_bytes = VECTOR_BYTES / sharers_of(kind), shift = shape.plain ? NO_SHIFT : s->format->shift;
    const char *low[CODE_COLS], *high[CODE_COLS];
    const real *scales[CODE_COLS];
    vec totals[CODE_ROWS][CODE_COLS];
    UNROLL for (int j = 0; j < cols; j++) {
        isize index = min(col + j, columns->count - 1);
        low[j] = column_of(&s->low, columns->first + index);
        high[j] = kind.high_bits ? column_of(&s->high, columns->first + index) : low[j];
        scales[j] = columns->scales + index * s->groups;
        UNROLL for (int i = 0; i < rows; i++) totals[i][j] = splat(0);
    }
    const isize pitch = s->pitch, steps = s->steps, length = s->run, to_shifts = columns->shifts - columns->scales;
    const Runs runs = s->runs;
    const isize lead = cols == 1 ? LEAD_BYTES : cols * s->low.columns.row_step;
    const vec *a = s->arranged + row * pitch;
    NO_UNROLL for (isize step = 0, run = 0; step < steps; run++) {
        const vec *extras = a;
        a += integer ? INTEGER_EXTRAS : 1;
        RunSums sums[CODE_COLS];
        UNROLL for (int j = 0; j < cols; j++) start_run(shape, &sums[j], extras, pitch);
        const isize end = min(step + length, steps);
        NO_UNROLL do {
            UNROLL for (int j = 0; j < cols; j++) prefetch((uintptr_t)low[j] + step * VECTOR_BYTES + lead);
            UNROLL for (int turn = 0; turn < max(shape.run, 1); turn++, step++, a += inputs)
                UNROLL for (int j = 0; j < cols; j++) {
                    Codes codes = codes_along(kind, low[j] + step * VECTOR_BYTES, high[j] + step * high_bytes);
                    add_step(kind, shape, &s->table, &sums[j], codes, a, pitch);
                }
        } while (!shape.run && step < end);
        UNROLL for (int j = 0; j < cols; j++) {
            vec scale = shape.plain ? splat(scales[j][run]) : lane_numbers(&runs, scales[j], run);
            if (shift) {
                vec shifts = lane_numbers(&runs, scales[j] + to_shifts, run);
                UNROLL for (int i = 0; i < rows; i++) {
                    const vec *of_row = extras + i * pitch;
                    vec sum = shifted_sum(shift, scale, shifts, run_sum(shape, &sums[j], i), of_row[INPUT_SUM]);
                    totals[i][j] += integer ? sum * of_row[INPUT_SCALE] : sum;
                }
            } else {
                UNROLL for (int i = 0; i < rows; i++) {
                    if (integer) totals[i][j] += run_sum(shape, &sums[j], i) * scale * extras[i * pitch + INPUT_SCALE];
                    else totals[i][j] += run_sum(shape, &sums[j], i) * scale;
                }
            }
        }
    }
    UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < cols; j++)
        results[i * CODE_BLOCK_COLS + col + j] = sum_lanes(totals[i][j]);
}

INLINE void code_tiles(Kind kind, Shape shape, const Stream *s, const Columns *columns, real *sums, isize row) {
    NO_UNROLL for (isize col = 0; col < columns->count; col += shape.cols)
        code_tile(kind, shape, s, columns, sums, row, col);
}

INLINE void code_rows(Kind kind, int integer, int rows, const Stream *s, const Columns *all, real *sums, isize row) {
#define TILES(run, plain) code_tiles(kind, (Shape){integer, rows, cols, run, plain}, s, all, sums, row)
    // Decoding takes most of a lone row's time, so that one leaves the registers to the decoder's constants.
    const int cols = integer || (rows > 1 && rows <= WIDE_TILE_ROWS) ? CODE_COLS : 1;
    const int span = 4 * fields_of(kind) * LANES;
    // Where a step is little work, a loop within each run and the table of groups would take a large part of the time.
    if ((kind.low_bits >= 4 && !kind.high_bits) || (rows == 1 && !integer)) {
        int plain = !s->format->shift && s->steps == s->groups * s->run && s->format->group == s->run * span;
        if (plain && s->run == 1) return TILES(1, 1);
        if (plain && s->run == 2 && (rows == 1 || integer)) return TILES(2, 1);
        if (plain && span == 32 && s->run == 4 && rows == 1) return TILES(4, 1);
        if (VECTOR_BYTES > 16 && s->run == 1) return TILES(1, 0);
    }
    TILES(0, 0);
}

#define CODE_ROWS_FUNCTION(name, integer, rows)                                                     \
    NO_INLINE void name(const Stream *s, const Columns *columns, real *sums, isize row) {           \
        if (integer && uses_vnni())                                                                 \
            WITH_KIND(*s->format, code_rows(with_vnni(KIND), integer, rows, s, columns, sums, row)) \
        else WITH_KIND(*s->format, code_rows(KIND, integer, rows, s, columns, sums, row))           \
    }
CODE_ROWS_FUNCTION(one_real_row, 0, 1)
CODE_ROWS_FUNCTION(two_real_rows, 0, 2)
CODE_ROWS_FUNCTION(most_real_rows, 0, CODE_ROWS)
CODE_ROWS_FUNCTION(one_integer_row, 1, 1)
CODE_ROWS_FUNCTION(two_integer_rows, 1, 2)
CODE_ROWS_FUNCTION(most_integer_rows, 1, CODE_ROWS)

// The floats for a block's scales, or for its shifts. A vector may be read from the last of them.
INLINE isize numbers_room(const Stream *s) { return s->blocks.block_cols * s->groups + LANES; }

static void code_task(const void *context, isize first, isize last, char *scratch) {
    const Stream *s = context;
    real *sums = (real *)scratch, *numbers = sums + CODE_ROWS * CODE_BLOCK_COLS;
    __builtin_memset(sums, 0, CODE_ROWS * CODE_BLOCK_COLS * sizeof(real));
    int integer = s->a_scales.data != NULL;
    for (isize index = first; index < last; index++) {
        Block block = block_at(&s->blocks, index);
        Columns columns = {block.first_col, block.cols, numbers, numbers + numbers_room(s)};
        widen_numbers(s, &columns);
        isize top = index / ceil_div(block.plan->n, s->blocks.block_cols) * s->blocks.block_rows;
        for (isize row = 0, rows; row < block.rows; row += rows) {
            isize left = block.rows - row;
            rows = left >= CODE_ROWS ? CODE_ROWS : min(left, 2);
            if (rows == 1) (integer ? one_integer_row : one_real_row)(s, &columns, sums, top + row);
            else if (rows == 2) (integer ? two_integer_rows : two_real_rows)(s, &columns, sums, top + row);
            else (integer ? most_integer_rows : most_real_rows)(s, &columns, sums, top + row);
            finish(&block, row, 0, rows, block.cols, sums, CODE_BLOCK_COLS);
        }
    }
}

// Finds the spare columns of a plane that is read `step_bytes` at a time, and returns the bytes of their copy.
static isize plan_spare(Plane *plane, isize n, isize steps, isize step_bytes) {
    if (!plane->columns.data) return 0;
    isize column_bytes = plane->columns.row_step, overhang = max(0, steps * step_bytes - column_bytes);
    plane->first_spare = max(0, n - ceil_div(overhang, column_bytes));
    return (n - plane->first_spare) * column_bytes + VECTOR_BYTES;
}

static void fill_spare(Plane *plane, char *to, isize size) {
    if (!size) return;
    plane->spare = to;
    __builtin_memcpy(to, at(plane->columns, plane->first_spare, 0), size - VECTOR_BYTES);
    __builtin_memset(to + size - VECTOR_BYTES, 0, VECTOR_BYTES);
}

// Lanes past the last group take its numbers, and meet only zeros of a.
static void map_groups(Stream *s, isize per_word) {
    isize group = 0, end = s->format->group;
    for (isize run = 0; run < s->run_count; run++)
        for (int lane = 0; lane < LANES; lane++) {
            isize depth = (run * s->run * LANES + lane) * per_word;
            for (; depth >= end && group + 1 < s->groups; end += s->format->group) group++;
            if (lane == 0) s->runs.first_group[run] = group;
            ((int32_t *)s->runs.lane_groups)[run * LANES + lane] = group - s->runs.first_group[run];
        }
}

// With `a_scales`, a holds 8-bit codes, and K counts their padding too.
EXPORT int KERNEL(quantized_dot)(const QuantizedProduct *plan, Buffers buffers) {
    const Product *p = &plan->product;
    const Format *format = &plan->format;
    Stream s = {
        .format = format,
        .table = table_of(format),
        .a = matrix_of(&p->a, &p->batch, 0, buffers),
        .a_scales = matrix_of(&plan->a_scales, &p->batch, 0, buffers),
        .numbers = matrix_of(&plan->scales, &p->batch, 0, buffers),
        .low.columns = matrix_of(&plan->codes, &p->batch, 0, buffers),
        .high.columns = matrix_of(&plan->high_codes, &p->batch, 0, buffers),
    };
    Kind kind = {format->low_bits, format->bits - format->low_bits, format->has_table, uses_vnni()};
    isize per_word = 4 * fields_of(kind), span = LANES * per_word;
    s.groups = ceil_div(p->k, format->group);
    s.steps = ceil_div(p->k, span);
    s.runs.mixed = s.groups > 1 && format->group % span;
    s.run = LONGEST_RUN;
    while (s.groups > 1 && s.run > 1 && format->group % (s.run * span)) s.run /= 2;
    s.run_count = ceil_div(s.steps, s.run);
    if (s.a_scales.data) s.pitch = s.steps * input_vectors(kind) + s.run_count * INTEGER_EXTRAS;
    else s.pitch = s.steps * per_word + s.run_count;
    // An odd pitch keeps the rows of a from all falling into one set of the cache.
    s.pitch |= 1;

    isize low_spare = plan_spare(&s.low, p->n, s.steps, VECTOR_BYTES);
    isize high_spare = plan_spare(&s.high, p->n, s.steps, VECTOR_BYTES / sharers_of(kind));
    uint64_t vectors = (uint64_t)p->m * s.pitch + s.run_count;
    uint64_t size = vectors * sizeof(vec) + s.run_count * sizeof(int32_t) + low_spare + high_spare + CACHE_LINE;
    char *memory = size > PTRDIFF_MAX ? NULL : malloc(size);
    if (!memory) return OUT_OF_MEMORY;
    s.arranged = (vec *)(memory + -(uintptr_t)memory % CACHE_LINE);
    s.runs.lane_groups = (mask *)(s.arranged + p->m * s.pitch);
    s.runs.first_group = (int32_t *)(s.arranged + vectors);
    fill_spare(&s.low, (char *)(s.runs.first_group + s.run_count), low_spare);
    fill_spare(&s.high, (char *)(s.runs.first_group + s.run_count) + low_spare, high_spare);
    map_groups(&s, per_word);

    // A block's weights stay in the second cache while its rows pass.
    isize threads = product_threads(p);
    isize widest = min(CODE_BLOCK_COLS, round_up(CODE_BLOCK_BYTES / s.low.columns.row_step + 1, LANES));
    s.blocks = (Blocks){p, buffers, CODE_BLOCK_ROWS, piece_length(p->n, threads, widest, LANES)};
    size_t line = s.steps * span + s.groups + LANES, room = CODE_ROWS * CODE_BLOCK_COLS + 2 * numbers_room(&s);
    int status = run_tasks(arrange_task, &s, p->m, threads_for(p->k / 4.0 * p->m), line * sizeof(real));
    if (status == OK) status = run_blocks(code_task, &s.blocks, threads, room * sizeof(real));
    free(memory);
    return status;
}
