// Which part of a product a workgroup does: one tile of one batch, over one stretch of the depths.
//
// A deep, narrow product has too few tiles to fill a GPU, so its depths are split into p.splits stretches of p.stretch.
// The stretches are then the last batch axis, and gemm_combine.wgsl adds up their results.

struct Job {
  at: Place,
  down: u32,
  across: u32,
  start: u32,
  depth: u32,
}

fn job_of(group: u32) -> Job {
  // Divisions are slow, and a single row of tiles is over too soon to hide them.
  if (p.groups == p.tiles_across) { return Job(origin(), 0u, group, 0u, p.k); }
  let tiles = p.tiles_down * p.tiles_across;
  let batch = group / tiles;
  let start = (batch % p.splits) * p.stretch;
  var at = locate(batch);
  at.a += start * p.a_col;
#if "b" in OPERANDS
  at.b += start * p.b_row;
#end

  // Tiles are taken in bands of eight rows, so that the workgroups in flight share their inputs in the cache.
  let band = (group % tiles) / (8u * p.tiles_across);
  let in_band = (group % tiles) % (8u * p.tiles_across);
  let height = min(8u, p.tiles_down - band * 8u);
  return Job(at, band * 8u + in_band % height, in_band / height, start, min(p.stretch, p.k - start));
}
