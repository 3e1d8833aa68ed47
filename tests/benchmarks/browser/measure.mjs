// What the JavaScript contenders share: the inputs of cases.py, the method of timing.py, and plain WebGPU transfers.

export const arrayType = (dtype) => (dtype === "float16" ? Float16Array : Float32Array);
export const requestAdapter = () => navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
export const adapterRuns = async ({ dtype }) => dtype === "float32" || (await requestAdapter()).features.has("shader-f16");
export const resultShape = ({ batch, m, n }) => (batch > 1 ? [batch, m, n] : [m, n]);
export const sizeOf = (shape) => shape.reduce((a, b) => a * b);

export async function operands(work) {
  const Type = arrayType(work.dtype);
  const pool = new Type(await (await fetch(`/pool/${work.dtype}`)).arrayBuffer());
  return work.operands.map(([shape, start]) => {
    const data = new Type(sizeOf(shape));
    for (let at = 0, from = start; at < data.length; at += pool.length - from, from = 0) {
      data.set(pool.subarray(from, from + data.length - at), at);
    }
    return { shape, data };
  });
}

export const sampleOf = ({ rows, n }, result) => rows.flatMap((row) => [...result.subarray(row * n, (row + 1) * n)]);

// Seconds a call. `queue(calls)` must have submitted that many when it ends.
export async function secondsWithin(budget, device, queue) {
  async function run(calls) {
    const start = performance.now();
    await queue(calls);
    await device.queue.onSubmittedWorkDone();
    return Math.max(performance.now() - start, 0.1) / 1000;
  }
  // Work that WebGPU rejects takes no time.
  let failure = null;
  const note = (event) => (failure ??= event.error.message);
  device.addEventListener("uncapturederror", note);
  device.lost.then((info) => (failure ??= `the device was lost: ${info.message}`));

  await run(2);
  let calls = 1;
  let times = [];
  while (times.length <= 3 && !failure) {
    const taken = await run(calls);
    times.push(taken);
    if (taken < 0.6 * budget) [calls, times] = [Math.ceil(calls * Math.min(budget / taken, 30)), []];
  }
  device.removeEventListener("uncapturederror", note);
  if (failure) throw new Error(failure);
  return times.slice(1).sort((a, b) => a - b)[1] / calls;
}

export function createBuffer(device, bytes, usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC) {
  return device.createBuffer({ size: Math.ceil(bytes / 16) * 16, usage: usage | GPUBufferUsage.COPY_DST });
}

export function upload(device, data) {
  const buffer = createBuffer(device, data.byteLength);
  const words = data.byteLength % 4 ? new Uint8Array(buffer.size) : data;
  if (words !== data) words.set(new Uint8Array(data.buffer));
  device.queue.writeBuffer(buffer, 0, words);
  return buffer;
}

export function submit(device, encode) {
  const encoder = device.createCommandEncoder();
  encode(encoder);
  device.queue.submit([encoder.finish()]);
}

// Fills the typed array `into`, and returns it.
export async function download(device, buffer, into, kept = null) {
  const staging = kept ?? createBuffer(device, buffer.size, GPUBufferUsage.MAP_READ);
  submit(device, (encoder) => encoder.copyBufferToBuffer(buffer, 0, staging, 0, staging.size));
  await staging.mapAsync(GPUMapMode.READ);
  into.set(new into.constructor(staging.getMappedRange(), 0, into.length));
  if (kept) staging.unmap();
  else staging.destroy();
  return into;
}
