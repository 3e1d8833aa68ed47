// What Python hands to a kernel. linmat/backends/cpu/abi.py mirrors these structures.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif
#if __has_feature(address_sanitizer)
// With a check at every access, kernels that are inlined and unrolled would take many minutes to compile.
#define INLINE static inline
#else
#define INLINE static inline __attribute__((always_inline))
#endif
#define NO_INLINE static __attribute__((noinline))

// As wide as a pointer, so that WebAssembly indexes without conversions.
typedef ptrdiff_t isize;

enum { MAX_BATCH_AXES = 6, MAX_SERIES = 25, CACHE_LINE = 64 };
// windows.h has taken the names INT32 and BOOL.
enum { FLOAT32, FLOAT16, BFLOAT16, FLOAT64, SIGNED32, BOOL8 };
enum { IDENTITY, RELU, GELU, GELU_TANH, SILU };
enum { NATURAL, DYADIC, SEQUENCY, ZIGZAG };
enum { SOFTMAX, LAYER_NORM, RMS_NORM };
enum { OK, OUT_OF_MEMORY, OUT_OF_RANGE };

// A batch of matrices in the buffer at `slot`, which is negative if there is none. Steps count elements.
typedef struct {
    isize slot, dtype, offset, row_step, col_step, batch_steps[MAX_BATCH_AXES];
} Operand;

typedef struct {
    isize count, axes, shape[MAX_BATCH_AXES];
} Batch;

// out = activation(alpha · a @ b + beta · c) + residual.
typedef struct {
    double alpha, beta;
    // The Chebyshev series of erfc that GELU needs. The NumPy path uses the same one.
    double series[MAX_SERIES], series_shift, series_stretch;
    isize series_terms, activation, m, n, k;
    Batch batch;
    Operand a, b, c, residual, out;
} Product;

enum { NO_SHIFT, ZEROS, OFFSETS };
enum { MAX_LEVELS = 64 };

// A BlockFormat of linmat/core/formats.py.
typedef struct {
    isize bits, low_bits, group, shift, has_table;
    int8_t levels[MAX_LEVELS];
} Format;

// A product whose b is packed: `codes`, `high_codes` and `scales` have a row for each of its columns, and words count
// as float32. With `a_scales`, a is codes too.
typedef struct {
    Product product;
    Format format;
    Operand codes, high_codes, scales, a_scales;
} QuantizedProduct;

// out = scale · H · (factors ⊙ rms_norm(x ⊙ activation(a), norm)) for the m × k floats of x, where H works in blocks.
// `gate` holds the sizes, a, out and the activation, without which there is no gating.
typedef struct {
    double root_eps, scale;
    Product gate;
    isize block;
    Operand x, norm, factors;
} Prologue;

// `codes` and `scales` from the m × k floats of x. Words of codes count as float32.
typedef struct {
    isize m, k, group, largest;
    Operand x, codes, scales;
} Rounding;

// out = after ⊙ scale · H · (before ⊙ x), for each row of length n.
typedef struct {
    double scale;
    // `streamed` says that results should go to memory past the caches.
    isize rows, n, order, streamed;
    Batch batch;
    Operand x, before, after, out;
} Transform;

// out = op(x) · weight + bias, for each row of length n. All rows share one weight and one bias.
typedef struct {
    double root_eps;
    isize op, rows, n;
    Batch batch;
    Operand x, weight, bias, out;
} Normalization;

// out = softmax(scale · q @ k.T + mask) @ v. The last batch axis is the `members`, the heads that share their keys.
typedef struct {
    double scale;
    isize causal, members, queries, keys, width, value_width;
    Batch batch;
    Operand q, k, v, mask, length, out;
} Attention;

// Turns the pairs of x. The last batch axis is its `heads`, of which the last 2 · kv_heads go to keys and values.
typedef struct {
    isize interleaved, heads, kv_heads, tokens, capacity, pairs, turns_slot;
    Batch batch;
    Operand x, positions, keys, values, out;
} Rope;

// A Python tuple of NumPy arrays. It is immutable and the caller holds it, so it can be read without the GIL.
typedef const struct Buffers *Buffers;

// The first byte of the array at `slot`.
char *buffer_at(Buffers buffers, isize slot);

// Only on x86-64.
int has_vnni(void);

INLINE isize min(isize a, isize b) { return a < b ? a : b; }
INLINE isize max(isize a, isize b) { return a > b ? a : b; }
INLINE isize magnitude(isize a) { return a < 0 ? -a : a; }
INLINE isize ceil_div(isize a, isize b) { return (a + b - 1) / b; }
INLINE isize round_up(isize a, isize b) { return ceil_div(a, b) * b; }
INLINE isize size_of(isize dtype) {
    return dtype == FLOAT32 || dtype == SIGNED32 ? 4 : dtype == FLOAT64 ? 8 : dtype == BOOL8 ? 1 : 2;
}
