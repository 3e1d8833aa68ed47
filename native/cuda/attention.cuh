// What the attention kernels share. A row is one query of one head. The rows of all the heads that share keys are taken
// together, query by query, and a block does ROWS of them. With p.code splits, it takes every p.code-th tile of keys.
//
// p.count  the keys that K holds          p.depth  1 if causal          p.alpha  the scale
// SPLIT    whether OUT gets a part for each split, which attention_join.cu finishes
#pragma once
#include "attention_weights.cuh"

constexpr int Q = FIRST, K = SECOND, V = THIRD, MASKS = FOURTH, LENGTH = FIFTH, FAULTS = SIXTH;
constexpr int MEMBER = AXES - 3, TOKEN = AXES - 2, COL = AXES - 1;
enum Mask { NONE, BOOLEAN, ADDITIVE };

struct Row {
  i64 member, query;
};

struct Job {
  const Params& p;
  Place place;
  i64 first_row, rows, length;
  int part;

  INLINE explicit Job(const Params& p) : p(p), rows(p.size[MEMBER] * p.size[TOKEN]), length(p.count) {
    const i64 tiles = (rows + ROWS - 1) / ROWS;
    i64 flat = blockIdx.x;
    part = split(flat, p.code);
    // The last queries see the most keys, so they start first.
    first_row = (tiles - 1 - split(flat, tiles)) * ROWS;
    place = locate(p, flat, MEMBER);
    if (present(p, LENGTH)) length = ((const int*)p.data[LENGTH])[place.at[LENGTH]];
    if (length < 0 || length > p.count) {
      int* note = (int*)p.data[FAULTS];
      note[0] = 2, note[1] = length, note[2] = p.count;
      length = 0;
    }
  }

  // Those past the last row repeat it.
  INLINE Row row(int i) const {
    i64 query = min(first_row + i, rows - 1);
    const i64 member = split(query, p.size[MEMBER]);
    return {member, query};
  }

  // How many keys a row sees.
  INLINE i64 seen(Row row) const { return max(length - p.depth * (p.size[TOKEN] - 1 - row.query), 0LL); }

  INLINE i64 index(int role, Row row, i64 col) const {
    const i64* step = p.operand[role].step;
    return place.at[role] + row.member * step[MEMBER] + row.query * step[TOKEN] + col * step[COL];
  }

  // The score of a key that the row would see if there were no mask.
  INLINE REAL masked(Row row, i64 key, REAL score) const {
    if (MASK == BOOLEAN) return ((const boolean*)p.data[MASKS])[index(MASKS, row, key)] ? score : HIDDEN;
    if (MASK == NONE) return score;
    const REAL mask = load<REAL>(p, MASKS, index(MASKS, row, key));
    return mask == HIDDEN ? HIDDEN : score + mask;
  }
};

// Where the result of row `i` of a job goes.
struct Result {
  const Params& p;
  i64 first;
  REAL largest, total;
  bool exists;

  INLINE Result(const Job& job, int i, REAL largest, REAL total)
      : p(job.p), largest(largest), total(total), exists(job.first_row + i < job.rows) {
    first = job.index(OUT, job.row(i), SPLIT ? job.part * PART_PITCH : 0);
  }

  // N neighbouring sums, from a column that N divides.
  template <int N>
  INLINE void write(int col, const REAL* sums) const {
    if (!exists || col >= VALUE_WIDTH) return;
    const REAL factor = SPLIT ? 1 : average(1, total);
    Pack<OUT_TYPE, N> run;
#pragma unroll
    for (int i = 0; i < N; i++) narrow(run.at[i], sums[i] * factor);
    OUT_TYPE* row = (OUT_TYPE*)p.data[OUT] + first;
    if (p.operand[OUT].vector) {
      store_whole(row + col, run);
    } else {
#pragma unroll
      for (int i = 0; i < N; i++)
        if (col + i < VALUE_WIDTH) row[(col + i) * p.operand[OUT].step[COL]] = run.at[i];
    }
    if (SPLIT && col == 0) narrow(row[PART_WEIGHTS], largest), narrow(row[PART_WEIGHTS + 1], total);
  }
};
