// What the attention kernels share. A row is one query of one head. The rows of all the heads that share keys are taken
// together, query by query, and a block does ROWS of them. With p.code splits, it does only every so many tiles of keys.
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

  // Writes one element of the result of row `i`.
  INLINE void finish(int i, int col, REAL sum, REAL largest, REAL total) const {
    if (first_row + i >= rows || col >= VALUE_WIDTH) return;
    if (!SPLIT) return store(p, index(OUT, row(i), col), average(sum, total));
    REAL* mine = (REAL*)p.data[OUT] + index(OUT, row(i), part * PART_PITCH);
    mine[col] = sum;
    if (col == 0) mine[PART_WEIGHTS] = largest, mine[PART_WEIGHTS + 1] = total;
  }
};
