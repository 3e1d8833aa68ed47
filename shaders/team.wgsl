// Teams: the p.lanes threads that share a piece of work. They are p.spacing apart, so that where rows lie side by side
// in memory, neighbouring threads belong to neighbouring teams and read neighbouring elements. Both are powers of two.

struct Member {
  team: u32,
  lane: u32,
}

fn member_of(group: u32, thread: u32) -> Member {
  let spacing_bits = countTrailingZeros(p.spacing);
  let lane_bits = countTrailingZeros(p.lanes);
  let within = ((thread >> (spacing_bits + lane_bits)) << spacing_bits) | (thread & (p.spacing - 1u));
  return Member(group * (${THREADS}u >> lane_bits) + within, (thread >> spacing_bits) & (p.lanes - 1u));
}
