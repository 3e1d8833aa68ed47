// Takes dense rows of Walsh coefficients from natural order to ORDER, "sequency" or "dyadic".
#include "common.wgsl"

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
#include "run.wgsl"

  let rank = col + vec4u(0u, 1u, 2u, 3u);
  // Dyadic order is natural order with the index bits reversed. Sequency order goes through the Gray code first.
  let dyadic = ${"rank ^ (rank >> vec4u(1u))" if ORDER == "sequency" else "rank"};
  let i = at.x + (reverseBits(dyadic) >> vec4u(countLeadingZeros(p.cols) + 1u));
  out_store(at.out + col, 1u, 3u, x_decode(vec4u(x_bits(i.x), x_bits(i.y), x_bits(i.z), x_bits(i.w))));
}
