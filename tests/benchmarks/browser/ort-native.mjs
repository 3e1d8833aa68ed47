// The build of onnxruntime-web with its native WebGPU provider, on JSPI, which costs less a call than Asyncify.
import * as ort from "/peers/ort/ort.jspi.bundle.min.mjs";
import { measureWith } from "./ort.mjs";

export { ways } from "./ort.mjs";
export const measure = measureWith.bind(null, ort);
