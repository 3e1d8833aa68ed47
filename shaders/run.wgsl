  // This thread's run of four along the last axis: its row in each operand, its column, and its last element.
  let run = group_index(id) * ${THREADS}u + thread;
  if (run >= p.runs) { return; }
  var at = locate(run / p.runs_per_row);
  let col = (run % p.runs_per_row) * 4u;
  let last = p.cols - 1u - col;
