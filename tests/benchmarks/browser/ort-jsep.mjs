// The build of onnxruntime-web whose WebGPU kernels are written in JavaScript.
import * as ort from "/peers/ort/ort.bundle.min.mjs";
import { measureWith } from "./ort.mjs";

export { ways } from "./ort.mjs";
export const measure = measureWith.bind(null, ort);
