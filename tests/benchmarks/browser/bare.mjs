// WebGPU with no library: the least that transfers and copies cost. Every buffer is made beforehand.
import { createBuffer, download, operands, requestAdapter, sampleOf, secondsWithin, submit, upload } from "./measure.mjs";

const device = await (await requestAdapter()).requestDevice();

// Sends both operands, and brings the second back in place of a result.
export async function transfer(work, budget) {
  const inputs = (await operands(work)).map(({ data }) => data);
  const buffers = inputs.map((data) => createBuffer(device, data.byteLength));
  const result = new Float32Array(inputs[1].length);
  const staging = createBuffer(device, result.byteLength, GPUBufferUsage.MAP_READ);
  const seconds = await secondsWithin(budget, device, async (calls) => {
    for (let i = 0; i < calls; i++) {
      inputs.forEach((data, j) => device.queue.writeBuffer(buffers[j], 0, data));
      await download(device, buffers[1], result, staging);
    }
  });
  return { seconds, sample: sampleOf(work, result), way: "writeBuffer, copy, map" };
}

export async function copy(work, budget) {
  const [{ data }] = await operands(work);
  const sources = [upload(device, data), upload(device, data)];
  const out = createBuffer(device, data.byteLength);
  const seconds = await secondsWithin(budget, device, (calls) =>
    submit(device, (encoder) => {
      for (let i = 0; i < calls; i++) encoder.copyBufferToBuffer(sources[i % 2], 0, out, 0, out.size);
    }),
  );
  return { seconds, sample: sampleOf(work, await download(device, out, data.fill(0))), way: "WebGPU" };
}
