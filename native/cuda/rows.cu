// softmax, layer_norm and rms_norm. A team of threads holds a row in its registers, so that the row is read only once.
//
// OP      which of the three
// WIDTH   the elements in one access, called a run. Above 1, the runs of x and out are contiguous and aligned
// RAGGED  whether a row may start and end between runs. The few elements there, its edges, go one to a thread
// RUNS    how many of them a thread holds
// LONG    whether a row may be more than its team holds. Each pass then reads it again, a chunk at a time
//
// p.depth is the number of lanes in a team, and p.alpha the square root of eps. Where rows lie side by side in memory,
// p.code neighbouring threads take neighbouring rows, and a team's lanes are that far apart.
#include "common.cuh"

enum RowOp { SOFTMAX, LAYER_NORM, RMS_NORM };
constexpr int X = FIRST, WEIGHT = SECOND, BIAS = THIRD, COL = AXES - 1, WARP = 32;
constexpr REAL SMALLEST = sizeof(REAL) == 4 ? 0x1p-126 : 0x1p-1022;
constexpr REAL LARGEST = sizeof(REAL) == 4 ? 0x1.fffffep127 : 0x1.fffffffffffffp1023;

// Unlike fmax, this keeps a NaN.
INLINE REAL at_least(REAL x, REAL least) { return x < least ? least : x; }

// Combines one value from every lane of a team, and gives all of them the result.
// Teams fill either a part of a warp that is a power of two, or the whole block.
template <class Combine>
INLINE REAL across_team(const Params& p, REAL value, REAL identity, Combine combine) {
  const int spacing = p.code, span = spacing * int(p.depth);
  const auto across_warp = [&] {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2)
      if (distance >= spacing && distance < span) value = combine(value, __shfl_xor_sync(~0u, value, distance));
  };
  across_warp();
  if (span <= WARP) return value;

  __shared__ REAL parts[MAX_THREADS];
  const int member = threadIdx.x % WARP;
  if (member < spacing) parts[threadIdx.x / WARP * spacing + member] = value;
  __syncthreads();
  value = identity;
#pragma unroll 1
  for (int i = member; i < span / WARP * spacing; i += WARP) value = combine(value, parts[i]);
  __syncthreads();
  across_warp();
  return value;
}

INLINE REAL team_sum(const Params& p, REAL value) {
  return across_team(p, value, 0, [](REAL a, REAL b) { return a + b; });
}

// This drops a NaN, which the sums then find.
INLINE REAL team_max(const Params& p, REAL value) {
  return across_team(p, value, -LARGEST, [](REAL a, REAL b) { return fmax(a, b); });
}

// One thread's share of a row: every lanes-th run.
struct Share {
  const Params& p;
  Place place;
  i64 first, end;  // Columns. A thread past the last row has none, but must still meet the others.
  int apart;       // The columns from one of its runs to the next.
  i64 start;       // The first column that it holds now,
  int left;        // and the distance from there to the end of the chunk or the row.
  REAL held[RUNS][WIDTH];
  i64 edge_col;    // Its element of the edges, which belongs to the first chunk.
  bool has_edge = false;
  REAL edge;

  INLINE explicit Share(const Params& p) : p(p) {
    const u32 spacing = p.code, lanes = p.depth, slot = threadIdx.x / spacing;
    const i64 row = i64(blockIdx.x) * (blockDim.x / lanes) + slot / lanes * spacing + threadIdx.x % spacing;
    place = locate(p, min(row, p.count - 1), COL);
    first = slot % lanes * WIDTH, end = row < p.count ? p.size[COL] : 0, apart = lanes * WIDTH;
    if (RAGGED) {
      const int lane = slot % lanes, head = -place.at[X] & (WIDTH - 1);
      first += head, end = head + ((end - head) & -WIDTH);
      edge_col = row >= p.count ? p.size[COL] : lane < head ? lane : end + lane - head;
    }
    if (!LONG) hold(first);
  }

  template <class T>
  INLINE T* address_of(int role, int run) const {
    const i64 step = WIDTH > 1 ? 1 : p.operand[role].step[COL];
    return (T*)p.data[role] + place.at[role] + start * step + run * (apart * step);
  }

  template <class T>
  INLINE Pack<T, WIDTH>* run_of(int role, int run) const { return (Pack<T, WIDTH>*)address_of<T>(role, run); }

  template <class T>
  INLINE T& edge_of(int role) const { return ((T*)p.data[role])[place.at[role] + edge_col]; }

  // A run of the weight or the bias, which does not start where a ragged row's runs do.
  template <class T>
  INLINE Pack<T, WIDTH> vector_run(int role, int run) const {
    if (!RAGGED) return *run_of<T>(role, run);
    Pack<T, WIDTH> values;
#pragma unroll
    for (int i = 0; i < WIDTH; i++) values.at[i] = address_of<T>(role, run)[i];
    return values;
  }

  template <class Use>
  INLINE void each_run(Use use) {
#pragma unroll
    for (int run = 0; run < RUNS; run++)
      if (run * apart < left) use(run);
  }

  template <class Use>
  INLINE void each_value(Use use) {
    each_run([&](int run) {
#pragma unroll
      for (int i = 0; i < WIDTH; i++) use(held[run][i]);
    });
    if (has_edge) use(edge);
  }

  // All loads start before any value is used.
  INLINE void hold(i64 col) {
    start = col, left = min(end - col, i64(RUNS * apart));
    Pack<X_TYPE, WIDTH> runs[RUNS] = {};
    each_run([&](int run) { runs[run] = *run_of<X_TYPE>(X, run); });
    has_edge = RAGGED && col == first && edge_col < p.size[COL];
    if (has_edge) edge = widen(edge_of<X_TYPE>(X));
#pragma unroll
    for (int i = 0; i < RUNS * WIDTH; i++) held[i / WIDTH][i % WIDTH] = widen(runs[i / WIDTH].at[i % WIDTH]);
  }

  template <class Use>
  INLINE void each_chunk(Use use) {
    if (!LONG) return use();
#pragma unroll 1
    for (i64 col = first; col < end; col += RUNS * apart) hold(col), use();
  }

  // Each chunk is added up by itself, which keeps the rounding of a long row small.
  template <class Term>
  INLINE REAL row_sum(Term term) {
    REAL total = 0;
    each_chunk([&] {
      REAL sum = 0;
      each_value([&](REAL& x) { sum += term(x); });
      total += sum;
    });
    return team_sum(p, total);
  }

  template <class Result>
  INLINE void write(Result result) {
    const auto finish = [&](OUT_TYPE& out, REAL x, const WEIGHT_TYPE& weight, const BIAS_TYPE& bias) {
      REAL y = result(x);
      if (HAS_WEIGHT) y *= widen(weight);
      if (HAS_BIAS) y += widen(bias);
      narrow(out, y);
    };
    each_chunk([&] {
      each_run([&](int run) {
        Pack<WEIGHT_TYPE, WIDTH> weight;
        Pack<BIAS_TYPE, WIDTH> bias;
        Pack<OUT_TYPE, WIDTH> out;
        if (HAS_WEIGHT) weight = vector_run<WEIGHT_TYPE>(WEIGHT, run);
        if (HAS_BIAS) bias = vector_run<BIAS_TYPE>(BIAS, run);
#pragma unroll
        for (int i = 0; i < WIDTH; i++) finish(out.at[i], held[run][i], weight.at[i], bias.at[i]);
        store_whole(run_of<OUT_TYPE>(OUT, run), out);
      });
      if (has_edge) finish(edge_of<OUT_TYPE>(OUT), edge, edge_of<WEIGHT_TYPE>(WEIGHT), edge_of<BIAS_TYPE>(BIAS));
    });
  }
};

// One pass finds both the largest value and the sum: each thread's sum is scaled down when it meets a larger value.
INLINE void softmax(const Params& p, Share& share) {
  // Starting from a finite value keeps a row of -inf from becoming NaN.
  REAL high = -LARGEST, sum = 0;
  share.each_chunk([&] {
    const REAL before = high;
    share.each_value([&](REAL x) { high = fmax(high, x); });
    if (LONG) sum *= exp(before - high);
    else high = team_max(p, high);
    REAL part = 0;
    share.each_value([&](REAL& x) { part += x = exp(x - high); });
    sum += part;
  });
  if (LONG) {
    const REAL mine = high;
    high = team_max(p, high);
    sum *= exp(mine - high);
  }
  const REAL factor = 1 / at_least(team_sum(p, sum), 1);
  share.write([&](REAL x) { return (LONG ? exp(x - high) : x) * factor; });
}

INLINE void normalize(const Params& p, Share& share) {
  // The largest x and the largest -x. Without a mean, only the larger of the two matters.
  REAL high = -LARGEST, depth = -LARGEST;
  share.each_chunk([&] {
    share.each_value([&](REAL x) {
      if (OP == LAYER_NORM) high = fmax(high, x), depth = fmax(depth, -x);
      else high = fmax(high, fabs(x));
    });
  });
  high = team_max(p, high);
  if (OP == LAYER_NORM) depth = team_max(p, depth);

  const REAL n = p.size[COL], root_eps = p.alpha, peak = fmax(fmax(high, depth), fmax(root_eps, SMALLEST));
  // The scale is a normal power of two, or NaN if the row has an infinity.
  const REAL scale = peak <= LARGEST ? fmax(ldexp(REAL(1), -ilogb(peak)), SMALLEST) : peak - peak;
  REAL mean = 0;
  if (OP == LAYER_NORM) {
    mean = share.row_sum([&](REAL x) { return x * scale; }) / n;
    mean = fmin(fmax(mean, -depth * scale), high * scale);
  }
  const auto centred = [&](REAL x) { return x * scale - mean; };
  const REAL squares = share.row_sum([&](REAL x) { return centred(x) * centred(x); });
  const REAL spread = squares / n + (root_eps * scale) * (root_eps * scale);
  const REAL factor = 1 / sqrt(at_least(spread, SMALLEST));
  share.write([&](REAL x) { return centred(x) * factor; });
}

KERNEL(MAX_THREADS, 1) {
  Share share(p);
  if constexpr (OP == SOFTMAX) softmax(p, share);
  else normalize(p, share);
}
