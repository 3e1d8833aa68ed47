// Softmax as the keys come: a weight is exp(score - largest), and the sums so far shrink when the largest grows.
// A compiler may assume that no float is infinite, so the two lowest finite ones stand in.

// The score of a key that a query does not see. Its weight is 0 even beside LOWEST.
const HIDDEN = -0x1.fffffep127f;
// The largest score before any key is seen.
const LOWEST = -0x1.fffffcp127f;

fn weight_of(score: f32, largest: f32) -> f32 {
  return exp(score - largest);
}

// The largest weight is 1, so only a query that sees nothing has a smaller total. Its sums are 0.
fn average(sums: vec4f, total: f32) -> vec4f {
  return sums / max(total, 0.5);
}
