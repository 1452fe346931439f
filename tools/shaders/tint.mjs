// Has Tint, the WGSL compiler of Dawn, check some files. It prints a line for each.
// usage: node tint.mjs DAWN.node FILE...

import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

// Tint does not know naga's cooperative matrices. Numbers stand in for them, which leaves every branch and barrier.
function inStandardWgsl(text) {
  const standard = text
    .replace(/^enable wgpu_cooperative_matrix;$|^diagnostic\(.*$/gm, "")
    .replace(/coop_mat\w+<\w+, \w>/g, "f32")
    .replace(/coopLoadT?<\w+>\(\s*&/g, "load_matrix(")
    .replace(/coopStoreT\((\w+), &/g, "store_matrix($1, ")
    .replaceAll("coopMultiplyAdd", "fma")
    .replace(/load_matrix\((\w+\[[^\]]*\])/g, "load_matrix(f32($1)");
  const standIns = `
    fn load_matrix(first: f32, stride: u32) -> f32 { return first; }
    fn store_matrix(matrix: f32, first: f32, stride: u32) {}`;
  return (/subgroup/.test(text.replace(/\/\/.*/g, "")) ? "enable subgroups;" : "") + standard + standIns;
}

const [dawn, ...files] = process.argv.slice(2);
const gpu = createRequire(import.meta.url)(dawn).create(["backend=null", "enable-dawn-features=allow_unsafe_apis"]);
const adapter = await gpu.requestAdapter();
const device = await adapter.requestDevice({ requiredFeatures: ["shader-f16", "subgroups"] });
for (const file of files) {
  device.pushErrorScope("validation");
  device.createShaderModule({ code: inStandardWgsl(readFileSync(file, "utf8")) });
  const error = await device.popErrorScope();
  console.log(JSON.stringify([file, error?.message ?? null]));
}
// Dawn would keep the process alive.
process.stdout.write("", () => process.exit());
