// A copy whose source is contiguous down its rows, and whose output along its columns. A workgroup passes a tile of
// ROWS × COLS through workgroup memory, so that both its reads and its writes are of neighbours.
#include "common.wgsl"
#let TURNS = ROWS * COLS // 4 // THREADS
#let DOWN, ACROSS = ROWS // 4, COLS // 4
// The four elements of a run are neighbours where they move as a vector. Otherwise the threads' elements are.
#let X_APART, X_START = (1, 4) if OPERANDS["x"].vector else (DOWN, 1)
#let OUT_APART, OUT_START = (1, 4) if OPERANDS["out"].vector else (ACROSS, 1)
// Halves that keep their dtype move as bits, since rounding by hand would take longer than the copy.
#let as_bits = OPERANDS["x"].dtype.endswith("float16") and OPERANDS["x"].dtype == OPERANDS["out"].dtype
#let kind = "u32" if as_bits else "f32" if "float" in OPERANDS["x"].dtype else "i32"

var<workgroup> tile: array<${kind}, ${ROWS * COLS}>;

// The tile takes all the memory that a device must have, so its columns are shuffled over the banks, and not padded.
fn slot(row: u32, col: u32) -> u32 {
  return (col * ${ROWS}u + row) ^ ((col >> ${int(ROWS < 32)}u) & 31u);
}

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let group = group_index(id);
  if (group >= p.groups) { return; }
  let first_col = (group % p.tiles_across) * ${COLS}u;
  let first_row = ((group / p.tiles_across) % p.tiles_down) * ${ROWS}u;
  let at = locate(group / p.tiles_across / p.tiles_down);

  // Places past an edge get copies, which are never stored. All loads start before any is used.
  let x_row = (thread % ${DOWN}u) * ${X_START}u;
  let x_col = thread / ${DOWN}u;
  let start = min(first_row + x_row, p.rows - ${X_START}u);
#for i in range(TURNS)
  let col${i} = min(first_col + x_col + ${i * THREADS // DOWN}u, p.cols - 1u);
  let bits${i} = x_fetch(at.x + start * p.x_row + col${i} * p.x_col, ${X_APART}u * p.x_row, (p.rows - 1u - start) / ${X_APART}u);
#end
#for i in range(TURNS)
#if as_bits and OPERANDS["x"].vector
  let run${i} = (bits${i}.xxyy >> vec4u(0u, 16u, 0u, 16u)) & vec4u(0xffffu);
#else
  let run${i} = ${f"bits{i}" if as_bits else f"x_decode(bits{i})"};
#end
#for j in range(4)
  tile[slot(x_row + ${j * X_APART}u, x_col + ${i * THREADS // DOWN}u)] = run${i}[${j}];
#end
#end
  workgroupBarrier();

  let out_col = (thread % ${ACROSS}u) * ${OUT_START}u;
  let col = first_col + out_col;
  if (col >= p.cols) { return; }
#for i in range(TURNS)
  let row${i} = thread / ${ACROSS}u + ${i * THREADS // ACROSS}u;
  if (first_row + row${i} < p.rows) {
    let run = vec4(${", ".join(f"tile[slot(row{i}, out_col + {j * OUT_APART}u)]" for j in range(4))});
    let index = at.out + (first_row + row${i}) * p.out_row + col * p.out_col;
#if not as_bits
    out_store(index, ${OUT_APART}u * p.out_col, (p.cols - 1u - col) / ${OUT_APART}u, run);
#elif OPERANDS["out"].vector
    out_data[index >> 2u] = run.xz | (run.yw << vec2u(16u));
#else
#for j in range(4)
    if (col + ${j * OUT_APART}u < p.cols) { out_put(index + ${j * OUT_APART}u * p.out_col, run[${j}]); }
#end
#end
  }
#end
}
