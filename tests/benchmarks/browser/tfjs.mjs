import "/peers/tfjs/tf-core.es2017.min.js";
import "/peers/tfjs/tf-backend-webgpu.es2017.min.js";
import { operands, sampleOf, secondsWithin } from "./measure.mjs";

const { tf } = globalThis;
if (!(await tf.setBackend("webgpu"))) throw new Error("TensorFlow.js could not start its WebGPU backend");
tf.enableProdMode();
tf.env().set("WEBGPU_CPU_FORWARD", false);
const backend = tf.backend();

// Values of WEBGPU_MATMUL_PROGRAM_TYPE. All but the packed program are meant for small results.
const PROGRAMS = { "its own choice": -1, "reduce program": 0, "split-K program": 1, "small-output program": 2 };

export function ways({ dtype, batch, m, n }) {
  if (dtype !== "float32") return [];
  return Object.keys(PROGRAMS).slice(0, batch === 1 && m * n <= 64 * 64 ? undefined : 1);
}

export async function measure(work, way, budget) {
  tf.env().set("WEBGPU_MATMUL_PROGRAM_TYPE", PROGRAMS[way]);
  const [a, b] = (await operands(work)).map(({ data, shape }) => tf.tensor(data, shape));
  const seconds = await secondsWithin(budget, backend.device, (calls) => {
    for (let i = 0; i < calls; i++) tf.matMul(a, b).dispose();
    // Its public calls submit the last, partial batch only along with a copy of the result.
    if (backend.commandEncoder) {
      backend.endComputePassEncoder();
      backend.submitQueue();
    }
  });
  const result = tf.matMul(a, b);
  const sample = sampleOf(work, await result.data());
  tf.dispose([a, b, result]);
  return { seconds, sample };
}
