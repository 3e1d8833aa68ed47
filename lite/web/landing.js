// Tells the visitor what this browser offers.

const ON_CPU = "The notebooks still run, on the CPU.";

async function examine() {
  if (!isSecureContext) {
    return ["none", "WebGPU needs a secure address.", `Open this page over HTTPS, or on localhost. ${ON_CPU}`];
  }
  if (!navigator.gpu) return ["none", "This browser has no WebGPU.", ON_CPU];
  // The request that linmat makes, so that both see the same adapter.
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" }).catch(() => null);
  if (!adapter) return ["none", "This browser offers no WebGPU adapter.", `It is off, or cannot use this GPU. ${ON_CPU}`];

  const { vendor, architecture, device, description, isFallbackAdapter } = adapter.info ?? {};
  const name = [vendor, architecture, description || device].filter(Boolean).join(" ");
  if (isFallbackAdapter ?? adapter.isFallbackAdapter) {
    const meaning = "The CPU stands in for a GPU. Everything runs, but slowly, and the timings say nothing about a GPU.";
    return ["software", "WebGPU is here, but only in software.", meaning, name];
  }
  return ["hardware", "WebGPU is ready.", "The notebooks will run on your GPU.", name];
}

const [state, verdict, meaning, name] = await examine();
const element = (id) => document.getElementById(id);
element("verdict").textContent = verdict;
element("meaning").textContent = meaning;
element("adapter").textContent = name ? `Adapter: ${name}.` : "";
element("webgpu").dataset.state = state;
