// Cumulative sums. Each of p.count teams does a row, and each of its threads RUNS runs of four that follow one another.
// With the flag, each sum stops before its own element. SUM is their type: unsigned for int32, so that they wrap.
#include "team.cuh"

constexpr int X = FIRST, CARRY = SECOND, COL = AXES - 1;

// The sum of the totals of the lanes before this one. Each step doubles the number of lanes that a sum covers.
INLINE SUM before_lane(const Member& me, SUM total) {
  __shared__ SUM totals[THREADS];
  totals[threadIdx.x] = total;
  __syncthreads();
  for (int reach = 1; reach < me.lanes; reach *= 2) {
    if (me.lane >= reach) total += totals[threadIdx.x - reach * me.spacing];
    __syncthreads();
    totals[threadIdx.x] = total;
    __syncthreads();
  }
  return me.lane ? totals[threadIdx.x - me.spacing] : 0;
}

KERNEL(THREADS, 1) {
  // Threads past the last team must still reach every barrier, so they get a row of no length.
  const Member me(p);
  const int count = me.team < p.count ? p.size[COL] : 0;
  const Place place = locate(p, min(me.team, p.count - 1), COL);
  const int first = me.lane * 4 * RUNS;
  const i64 x_step = p.operand[X].step[COL], out_step = p.operand[OUT].step[COL];

  Pack<IN, 4> runs[RUNS] = {};
#pragma unroll
  for (int r = 0; r < RUNS; r++) {
    const int col = first + 4 * r;
    const IN* x = (const IN*)p.data[X] + place.at[X] + col * x_step;
    if (p.operand[X].aligned && col + 4 <= count) {
      runs[r] = as_run(x);
    } else {
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (col + i < count) runs[r].at[i] = x[i * x_step];
    }
  }

  SUM sums[4 * RUNS], total = 0;
#pragma unroll
  for (int i = 0; i < 4 * RUNS; i++) {
    const SUM through = total + SUM(widen(runs[i / 4].at[i % 4]));
    sums[i] = me.flag ? total : through;
    total = through;
  }

  const SUM before = before_lane(me, total);
  const SUM carry = present(p, CARRY) ? ((const SUM*)p.data[CARRY])[place.at[CARRY]] : 0;
#pragma unroll
  for (int r = 0; r < RUNS; r++) {
    const int col = first + 4 * r;
    RESULT* out = (RESULT*)p.data[OUT] + place.at[OUT] + col * out_step;
    Pack<RESULT, 4> run;
#pragma unroll
    for (int i = 0; i < 4; i++) narrow(run.at[i], VALUE(carry + (before + sums[4 * r + i])));
    if (p.operand[OUT].aligned && col + 4 <= count) {
      store_whole(out, run);
    } else {
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (col + i < count) out[i * out_step] = run.at[i];
    }
  }
}
