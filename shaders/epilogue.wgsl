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

// Writes four columns of one row, from `col` on and `gap` apart, as far as they exist.
fn finish_apart(at: Place, row: u32, col: u32, gap: u32, sum: vec4f) {
  if (row >= p.m || col >= p.n) { return; }
  let last = (p.n - 1u - col) / gap;
  var y = p.alpha * sum;
#if "c" in OPERANDS
  y += p.beta * c_load(at.c + row * p.c_row + col * p.c_col, gap * p.c_col, last);
#end
  y = activate(y);
#if "residual" in OPERANDS
  y += residual_load(at.residual + row * p.residual_row + col * p.residual_col, gap * p.residual_col, last);
#end
  out_store(at.out + row * p.out_row + col * p.out_col, gap * p.out_col, last, y);
}

fn finish(at: Place, row: u32, col: u32, sum: vec4f) {
  finish_apart(at, row, col, 1u, sum);
}
