import { defaultDevice, getWebGPUDevice, init, jit, numpy as np } from "/peers/jax/index.js";
import { adapterRuns, operands, sampleOf, secondsWithin } from "./measure.mjs";

await init("webgpu");
defaultDevice("webgpu");

export const ways = async (work) => ((await adapterRuns(work)) ? ["jit"] : []);

export async function measure(work, _, budget) {
  const [a, b] = (await operands(work)).map(({ data, shape }) => np.array(data, { shape, dtype: work.dtype }));
  const product = jit((x, y) => np.matmul(x, y));
  // jax-js drops a result that nobody asks for. Asking for its buffer submits the work, with no wait and no copy.
  const seconds = await secondsWithin(budget, getWebGPUDevice(), (calls) => {
    for (let i = 0; i < calls; i++) product(a.ref, b.ref).gpuBufferSync();
  });
  const sample = sampleOf(work, await product(a, b).data());
  product.dispose();
  return { seconds, sample };
}
