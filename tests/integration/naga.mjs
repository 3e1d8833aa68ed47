// node naga.mjs: writes MSL and HLSL beside each WGSL file in its folder, and prints what naga refuses.
import fs from "node:fs";
import { translate } from "naga-wasm";

// The oldest that have all of the optional features: Metal on macOS 11, and the shader model with packed dot products.
const TARGETS = { msl: { langVersion: [2, 3] }, hlsl: { shaderModel: "6_4" } };

for (const file of fs.readdirSync(".").filter((name) => name.endsWith(".wgsl"))) {
  // naga has subgroups without their directive, so the wgpu driver removes it too.
  const source = fs.readFileSync(file, "utf8").replace("enable subgroups;", "");
  for (const [to, options] of Object.entries(TARGETS)) {
    try {
      fs.writeFileSync(file.replace(/wgsl$/, to), translate({ from: "wgsl", to, source, options }));
    } catch (error) {
      console.log(`${file} to ${to}: ${error.formatted ?? error}`);
    }
  }
}
