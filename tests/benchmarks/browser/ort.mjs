// onnxruntime-web, of either build, with its inputs and outputs bound to GPU buffers.
import * as shared from "./measure.mjs";
import { productsModel } from "./onnx.mjs";

// A run of a session is a submit. A graph of several products spreads its cost, as a real model would.
const PRODUCTS = 8;

const WAYS = {
  "IO binding": { capture: false, constant: false },
  "graph capture": { capture: true, constant: false },
  "graph capture, constant weight": { capture: true, constant: true },
};

export const ways = async (work) => ((await shared.adapterRuns(work)) ? Object.keys(WAYS) : []);

export async function measureWith(ort, work, way, budget) {
  const { capture, constant } = WAYS[way];
  const [a, b] = await shared.operands(work);
  const shape = shared.resultShape(work);
  const result = new (shared.arrayType(work.dtype))(shared.sizeOf(shape));
  ort.env.wasm.numThreads = 1;
  ort.env.webgpu.powerPreference = "high-performance";
  const session = await ort.InferenceSession.create(productsModel(PRODUCTS, work.dtype, a, b, shape, constant), {
    executionProviders: [{ name: "webgpu", validationMode: "wgpuOnly" }],
    preferredOutputLocation: "gpu-buffer",
    enableGraphCapture: capture,
  });
  const device = await ort.env.webgpu.device;
  const buffers = [];
  function tensor(buffer, dims) {
    buffers.push(buffer);
    return ort.Tensor.fromGpuBuffer(buffer, { dataType: work.dtype, dims });
  }
  const left = tensor(shared.upload(device, a.data), a.shape);
  const feeds = constant ? {} : { b: tensor(shared.upload(device, b.data), b.shape) };
  // A captured graph keeps its own outputs: the native build's replays fail at random on buffers of ours.
  const out = capture ? null : tensor(shared.createBuffer(device, result.byteLength), shape);
  const fetches = {};
  for (let i = 0; i < PRODUCTS; i++) [feeds[`a${i}`], fetches[`c${i}`]] = [left, out];

  let outputs = {};
  const drop = () => capture && Object.values(outputs).forEach((output) => output.dispose());
  async function run(calls) {
    for (let i = 0; i < calls; i++) {
      drop();
      outputs = await session.run(feeds, fetches);
    }
  }
  const seconds = await shared.secondsWithin(budget, device, run);
  // The result that is checked comes from a replay, like those that were timed.
  shared.submit(device, (encoder) => encoder.clearBuffer(outputs.c3.gpuBuffer));
  await run(1);
  await shared.download(device, outputs.c3.gpuBuffer, result);
  drop();
  await session.release();
  for (const buffer of buffers) buffer.destroy();
  return { seconds: seconds / PRODUCTS, sample: shared.sampleOf(work, result) };
}
