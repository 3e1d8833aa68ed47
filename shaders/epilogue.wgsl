// The end of every product kernel: out = activation(alpha · sum + beta · c) + residual.
//
// ACTIVATION  the name of one of FUNCTIONS, or None
#include "functions.wgsl"

fn activate(x: vec4f) -> vec4f {
#if ACTIVATION
  return vec4f(${", ".join(f"{ACTIVATION}(x.{lane})" for lane in "xyzw")});
#else
  return x;
#end
}

// Writes columns `col` to `col + 3` of one row, as far as they exist.
fn finish(at: Place, row: u32, col: u32, sum: vec4f) {
  if (row >= p.m || col >= p.n) { return; }
  let last = p.n - 1u - col;
  var y = p.alpha * sum;
#if "c" in OPERANDS
  y += p.beta * c_load(at.c + row * p.c_row + col * p.c_col, p.c_col, last);
#end
  y = activate(y);
#if "residual" in OPERANDS
  y += residual_load(at.residual + row * p.residual_row + col * p.residual_col, p.residual_col, last);
#end
  out_store(at.out + row * p.out_row + col * p.out_col, p.out_col, last, y);
}
