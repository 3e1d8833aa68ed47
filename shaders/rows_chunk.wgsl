  // A thread's runs from column `chunk` on. All loads start before any is used, and one past the end repeats the last.
#for i in range(RUNS)
  let col${i} = min(chunk + ${4 * LANES * i}u, (p.cols - 1u) & ~${START - 1}u);
  let last${i} = (p.cols - 1u - col${i}) / ${GAP}u;
  var x${i} = x_load(at.x + col${i} * p.x_col, ${GAP}u * p.x_col, last${i});
#end
