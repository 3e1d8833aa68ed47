import { loadLinmat } from "/loader.mjs";

const pyodide = await loadLinmat([], {});
await pyodide.runPythonAsync("import json; from tests.benchmarks import cases, webgpu_cases");

// linmat opens a lost device anew by itself, and Pyodide is slow to load.
export const recovers = true;

async function python(code) {
  const proxy = await pyodide.runPythonAsync(code);
  const value = proxy.toJs({ dict_converter: Object.fromEntries, create_pyproxies: false });
  proxy.destroy();
  return value;
}

export async function describe() {
  const brands = (await navigator.userAgentData?.getHighEntropyValues(["fullVersionList"]))?.fullVersionList;
  const chromium = brands?.find(({ brand }) => brand === "Chromium");
  const browser = chromium ? `Chromium ${chromium.version}` : navigator.userAgent;
  return { ...(await python("webgpu_cases.describe()")), browser, pyodide: pyodide.version };
}

export function measure(work, budget) {
  pyodide.globals.set("fields", JSON.stringify(work));
  return python(`webgpu_cases.measure(cases.Case(**json.loads(fields)), ${budget})`);
}

export const dispatch = (budget) => python(`from tests.benchmarks.browser import jsproxy; jsproxy.measure(${budget})`);
