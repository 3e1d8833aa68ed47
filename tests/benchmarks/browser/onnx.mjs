// Writes an ONNX model of matrix products. The numbers are those of the fields in onnx.proto.

function varint(value) {
  const bytes = [];
  for (; value > 127; value >>>= 7) bytes.push((value & 127) | 128);
  return new Uint8Array([...bytes, value]);
}

// A field as a list of byte arrays. `value` is an integer, a string, bytes, or a list of fields.
function field(number, value) {
  if (typeof value === "number") return [varint(number << 3), varint(value)];
  const parts = typeof value === "string" ? [new TextEncoder().encode(value)] : [value].flat(3);
  return [varint((number << 3) | 2), varint(parts.reduce((sum, part) => sum + part.length, 0)), ...parts];
}

// c0 = a0·b, c1 = a1·b and so on. Each has its own input, or the optimiser would merge them.
export function productsModel(count, dtype, a, b, resultShape, constant) {
  const type = { float32: 1, float16: 10 }[dtype];
  const value = (name, shape) => {
    const dimensions = shape.map((length) => field(1, [field(1, length)]));
    return [field(1, name), field(2, [field(1, [field(1, type), field(2, dimensions)])])];
  };
  const graph = [field(2, "products")];
  for (let i = 0; i < count; i++) {
    graph.push(field(1, [field(1, `a${i}`), field(1, "b"), field(2, `c${i}`), field(3, `p${i}`), field(4, "MatMul")]));
    graph.push(field(11, value(`a${i}`, a.shape)), field(12, value(`c${i}`, resultShape)));
  }
  const tensor = [...b.shape.map((length) => field(1, length)), field(2, type), field(8, "b")];
  graph.push(constant ? field(5, [...tensor, field(9, new Uint8Array(b.data.buffer))]) : field(11, value("b", b.shape)));
  const parts = [field(1, 8), field(8, [field(2, 17)]), field(7, graph)].flat();
  const model = new Uint8Array(parts.reduce((sum, part) => sum + part.length, 0));
  parts.reduce((at, part) => (model.set(part, at), at + part.length), 0);
  return model;
}
