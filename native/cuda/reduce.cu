// A reduction of rows. Each team does one stretch of a row, or of a run of WIDTH rows, and leaves its result in OUT.
// There are p.count teams, a row has p.depth elements, and a stretch p.beta.
//
// ALONG    whether a load takes WIDTH neighbours in one row. If not, it takes one element from each row of a run
// VECTOR   whether those are next to each other and aligned
// UNROLL   the loads that a thread starts before it uses the first
// VALUE    the type of the terms. With TRUTHS, they are 0 or 1
// COMBINE  the scalar function of x and y that combines two terms, and IDENTITY the term that changes nothing
// FINDS    1 or -1 if the index of the maximum or the minimum is sought. BEST then gets the result itself, and PLACES
//          has the index that each element of X stands for
// SHIFTS   1 if PIVOT is subtracted from each element, and 2 if CENTRE is too, and the difference is squared
// DIVIDES  whether the result is divided by p.alpha, and with the flag gives its square root
#include "math.cuh"
#include "team.cuh"

using Value = VALUE;
using Real = VALUE;
using Loaded = Pack<IN, WIDTH>;
constexpr int X = FIRST, PIVOT = SECOND, CENTRE = THIRD, BEST = FOURTH, PLACES = FIFTH;
constexpr int ROW = AXES - 2, COL = AXES - 1;
constexpr int RESULTS = ALONG ? 1 : WIDTH;

INLINE Value combined(Value x, Value y) { return COMBINE; }

// Only a better value replaces the first state. If none does, all elements are equal, and index 0 is the answer.
struct State {
  Value value = IDENTITY;
  int index = 0;
};

// A NaN beats every number, and nothing beats a NaN.
INLINE bool beats(Value x, Value best) { return !(FINDS > 0 ? x <= best : x >= best) && best == best; }

INLINE State merged(State a, State b) {
  if (!FINDS) return {combined(a.value, b.value)};
  return (b.index < a.index ? !beats(a.value, b.value) : beats(b.value, a.value)) ? b : a;
}

template <class T> INLINE Value apart(T x, T pivot) { return Value(x) - Value(pivot); }
// Unsigned, the distance between two int32 cannot overflow.
INLINE Value apart(int x, int pivot) { return x < pivot ? -Value(u32(pivot) - u32(x)) : Value(u32(x) - u32(pivot)); }

INLINE Value term(IN x, IN pivot, Value centre) {
  if (TRUTHS) return widen(x) != 0;
  if (!SHIFTS) return widen(x);
  const Value distance = apart(widen(x), widen(pivot));
  return SHIFTS == 1 ? distance : (distance - centre) * (distance - centre);
}

// Combines N terms as a tree, down to one for each result.
template <int N>
INLINE void fold(Value* terms) {
  if constexpr (N > RESULTS) {
#pragma unroll
    for (int t = 0; t < N / 2; t++) terms[t] = combined(terms[t], terms[t + N / 2]);
    fold<N / 2>(terms);
  }
}

// Lane 0 gets the states of its whole team, merged as a tree.
INLINE void over_team(const Member& me, State (&states)[RESULTS]) {
  __shared__ Value values[RESULTS][THREADS];
  __shared__ int indices[FINDS ? RESULTS : 1][THREADS];
  int half = me.lanes / 2;
  for (; half > 0 && half * me.spacing >= WARP; half /= 2) {
    if (me.lane >= half && me.lane < 2 * half) {
#pragma unroll
      for (int r = 0; r < RESULTS; r++) {
        values[r][threadIdx.x] = states[r].value;
        if (FINDS) indices[r][threadIdx.x] = states[r].index;
      }
    }
    __syncthreads();
    if (me.lane < half) {
      const int other = threadIdx.x + half * me.spacing;
#pragma unroll
      for (int r = 0; r < RESULTS; r++) states[r] = merged(states[r], {values[r][other], FINDS ? indices[r][other] : 0});
    }
  }
  for (; half > 0; half /= 2) {
#pragma unroll
    for (int r = 0; r < RESULTS; r++) {
      State other{__shfl_xor_sync(~0u, states[r].value, half * me.spacing)};
      if (FINDS) other.index = __shfl_xor_sync(~0u, states[r].index, half * me.spacing);
      states[r] = merged(states[r], other);
    }
  }
}

// One instruction. The compiler would split the load of a struct whose members are narrower than a word.
INLINE Loaded load_whole(const IN* address) {
  if constexpr (sizeof(Loaded) == 16) {
    const uint4 bits = *(const uint4*)address;
    return (const Loaded&)bits;
  } else if constexpr (sizeof(Loaded) == 8) {
    const uint2 bits = *(const uint2*)address;
    return (const Loaded&)bits;
  } else {
    return *(const Loaded*)address;
  }
}

KERNEL(THREADS, BLOCKS) {
  const Member me(p);
  const i64 rows = p.size[ROW], runs = (rows + RESULTS - 1) / RESULTS;
  i64 run = min(me.team, p.count - 1), stretch = 0, batch = 0;
  // Divisions are slow, and a short row is over too soon to hide them.
  if (p.count > runs) batch = run, run = split(batch, runs), stretch = split(batch, p.size[COL]);
  const Place place = locate(p, batch, ROW);

  // Threads past the last team must still reach every barrier, so they get a stretch of no length.
  const i64 start = stretch * i64(p.beta);
  const int count = me.team < p.count ? min(i64(p.beta), p.depth - start) : 0;

  // Unless they make a vector, the rows of a run are far apart, so that each load is next to those of other threads.
  const auto row = [&](int r) { return VECTOR ? run * RESULTS + r : run + r * runs; };
  const auto at = [&](int role, int r, i64 col) {
    const i64 existing = VECTOR ? row(r) : min(row(r), rows - 1);
    return place.at[role] + existing * p.operand[role].step[ROW] + col * p.operand[role].step[COL];
  };

  IN pivots[RESULTS] = {};
  Value centres[RESULTS] = {};
  const IN* starts[RESULTS];
#pragma unroll
  for (int r = 0; r < RESULTS; r++) {
    starts[r] = (const IN*)p.data[X] + at(X, r, start);
    if (SHIFTS > 0) pivots[r] = ((const IN*)p.data[PIVOT])[at(PIVOT, r, 0)];
    if (SHIFTS > 1) centres[r] = ((const Value*)p.data[CENTRE])[at(CENTRE, r, 0)];
  }

  // Loads along a row are aligned, wherever the stretch starts. What they bring from before or after it is left out.
  const int skew = ALONG ? at(X, 0, start) & (WIDTH - 1) : 0;
  const int loads = ALONG && count ? (skew + count + WIDTH - 1) / WIDTH : count;
  const i64 step = ALONG ? WIDTH : p.operand[X].step[COL];

  State states[RESULTS];
#pragma unroll 1
  for (int turn = me.lane; turn < loads; turn += UNROLL * me.lanes) {
    Loaded loaded[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      const i64 offset = min(turn + u * me.lanes, loads - 1) * step - skew;
      if constexpr (VECTOR) {
        loaded[u] = load_whole(starts[0] + offset);
      } else {
#pragma unroll
        for (int r = 0; r < RESULTS; r++) loaded[u].at[r] = starts[r][offset];
      }
    }

    const auto index = [&](int u, int i) { return ALONG ? (turn + u * me.lanes) * WIDTH + i - skew : turn + u * me.lanes; };
    const auto take = [&](bool at_an_end) {
      Value terms[UNROLL * WIDTH];
#pragma unroll
      for (int t = 0; t < UNROLL * WIDTH; t++) {
        const int u = t / WIDTH, i = t % WIDTH, r = t % RESULTS;
        terms[t] = at_an_end && u32(index(u, i)) >= count ? IDENTITY : term(loaded[u].at[i], pivots[r], centres[r]);
        if (FINDS && beats(terms[t], states[r].value)) states[r] = {terms[t], index(u, i)};
      }
      if (FINDS) return;
      fold<UNROLL * WIDTH>(terms);
#pragma unroll
      for (int r = 0; r < RESULTS; r++) states[r].value = combined(states[r].value, terms[r]);
    };
    if (index(0, 0) >= 0 && index(UNROLL - 1, WIDTH - 1) < count) take(false);
    else take(true);
  }

  over_team(me, states);
  if (me.lane > 0 || me.team >= p.count) return;
#pragma unroll
  for (int r = 0; r < RESULTS; r++) {
    if (row(r) >= rows) return;
    RESULT& out = ((RESULT*)p.data[OUT])[at(OUT, r, stretch)];
#if FINDS
    const i64 index = start + states[r].index;
    out = present(p, PLACES) ? ((const int*)p.data[PLACES])[at(PLACES, r, index)] : index;
    if (present(p, BEST)) ((Value*)p.data[BEST])[at(BEST, r, stretch)] = states[r].value;
#elif DIVIDES
    const Value quotient = p.alpha == 1 ? states[r].value : states[r].value / Value(p.alpha);
    narrow(out, me.flag ? sqrt(quotient) : quotient);
#else
    narrow(out, states[r].value);
#endif
  }
}
