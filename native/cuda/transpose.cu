// A copy whose source is contiguous along the last axis but one, and whose output along the last. A block passes a tile
// of ROWS × COLS through shared memory, so that both its reads and its writes are of neighbours.
//
// X_WIDTH, OUT_WIDTH  the elements in one access. Above 1, such runs are whole, contiguous and aligned
#include "common.cuh"

constexpr int X = FIRST, ROW = AXES - 2, COL = AXES - 1;
constexpr int LOADS = ROWS * COLS / X_WIDTH / THREADS, STORES = ROWS * COLS / OUT_WIDTH / THREADS;

KERNEL(THREADS, BLOCKS) {
  // The padding spreads a column of the tile over the memory banks.
  __shared__ decltype(widen(X_TYPE{})) tile[COLS][ROWS + 1];

  i64 batch = blockIdx.x;
  const i64 first_col = COLS * split(batch, (p.size[COL] + COLS - 1) / COLS);
  const i64 first_row = ROWS * split(batch, (p.size[ROW] + ROWS - 1) / ROWS);
  const int rows = min(p.size[ROW] - first_row, i64(ROWS)), cols = min(p.size[COL] - first_col, i64(COLS));
  Place place = locate(p, batch, ROW);
  place.advance(p, ROW, first_row);
  place.advance(p, COL, first_col);
  const auto offset = [&](int role, int row, int col) {
    return place.at[role] + row * p.operand[role].step[ROW] + col * p.operand[role].step[COL];
  };

  // The threads cover whole lines of the tile, so each keeps its place along them. All loads start before any is used.
  constexpr int DOWN = ROWS / X_WIDTH, ACROSS = COLS / OUT_WIDTH;
  const int x_row = threadIdx.x % DOWN * X_WIDTH, x_col = threadIdx.x / DOWN;
  const X_TYPE* x = (const X_TYPE*)p.data[X] + offset(X, x_row, x_col);
  Pack<X_TYPE, X_WIDTH> runs[LOADS] = {};
#pragma unroll
  for (int i = 0; i < LOADS; i++, x += THREADS / DOWN * p.operand[X].step[COL])
    if (x_row < rows && x_col + i * THREADS / DOWN < cols) runs[i] = *(const Pack<X_TYPE, X_WIDTH>*)x;
#pragma unroll
  for (int i = 0; i < LOADS; i++)
#pragma unroll
    for (int j = 0; j < X_WIDTH; j++) tile[x_col + i * THREADS / DOWN][x_row + j] = widen(runs[i].at[j]);
  __syncthreads();

  const int out_row = threadIdx.x / ACROSS, out_col = threadIdx.x % ACROSS * OUT_WIDTH;
  OUT_TYPE* out = (OUT_TYPE*)p.data[OUT] + offset(OUT, out_row, out_col);
#pragma unroll
  for (int i = 0; i < STORES; i++, out += THREADS / ACROSS * p.operand[OUT].step[ROW]) {
    const int row = out_row + i * THREADS / ACROSS;
    Pack<OUT_TYPE, OUT_WIDTH> run;
#pragma unroll
    for (int j = 0; j < OUT_WIDTH; j++) narrow(run.at[j], tile[out_col + j][row]);
    if (row < rows && out_col < cols) store_whole(out, run);
  }
}
