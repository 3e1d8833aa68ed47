"""Subgroup matrices in plain WGSL, so that a device without them can still run the rest of the shaders."""

import re
from contextlib import contextmanager
from unittest import mock

from linmat.backends.webgpu.driver import MATRICES

FUNCTIONS = """
const row_major = true;
const col_major = false;
var<private> lane: u32;

// An operand is only its address, and each of 32 threads keeps two runs of four sums.
struct Piece { share: u32, start: u32, pitch: u32, by_rows: bool }

fn entry(is_a: bool, piece: Piece, row: u32, col: u32) -> f32 {
  let at = select(vec2u(col, row), vec2u(row, col), piece.by_rows);
  let i = piece.start + at.x * piece.pitch + at.y / 8u;
  var run: vec4u;
  if (is_a) { run = a_slices[piece.share][i]; } else { run = b_slices[piece.share][i]; }
  return unpack2x16float(run[(at.y / 2u) % 4u])[at.y % 2u];
}

fn subgroupMatrixMultiplyAccumulate(left: Piece, right: Piece, before: mat2x4f) -> mat2x4f {
  var sums = before;
  // A bound that the compiler cannot see keeps it from unrolling this at every call.
  for (var i = 0u; i < 128u * min(p.groups, 1u); i++) {
    let run = lane + 32u * (i / 64u);
    let j = (i / 16u) % 4u;
    sums[i / 64u][j] += entry(true, left, run / 4u, i % 16u) * entry(false, right, i % 16u, (run % 4u) * 4u + j);
  }
  return sums;
}

fn store_sums(share: u32, start: u32, sums: mat2x4f, pitch: u32) {
  a_slices[share][start + (lane / 4u) * pitch + lane % 4u] = bitcast<vec4u>(sums[0]);
  a_slices[share][start + (lane / 4u + 8u) * pitch + lane % 4u] = bitcast<vec4u>(sums[1]);
}
"""

# For attention_matrices.wgsl. A thread keeps eight sums of one row, and that row of a left operand.
ATTENTION_FUNCTIONS = """
const row_major = true;
const col_major = false;
var<private> lane: u32;

struct Piece { start: u32, pitch: u32, is_value: bool }

fn load_left(share: u32, start: u32, pitch: u32) -> array<vec4u, 2> {
  return array(lines[share][start + lane / 2u * pitch], lines[share][start + lane / 2u * pitch + 1u]);
}

fn load_result(share: u32, start: u32, pitch: u32) -> mat2x4f {
  let at = start + lane / 2u * pitch + lane % 2u * 2u;
  return mat2x4f(bitcast<vec4f>(lines[share][at]), bitcast<vec4f>(lines[share][at + 1u]));
}

fn store_sums(share: u32, start: u32, sums: mat2x4f, pitch: u32) {
  let at = start + lane / 2u * pitch + lane % 2u * 2u;
  lines[share][at] = bitcast<vec4u>(sums[0]);
  lines[share][at + 1u] = bitcast<vec4u>(sums[1]);
}

fn subgroupMatrixMultiplyAccumulate(left: array<vec4u, 2>, right: Piece, before: mat2x4f) -> mat2x4f {
  var sums = before;
  for (var i = 0u; i < 128u * min(p.groups, 1u); i++) {
    let depth = i % 16u;
    let at = select(vec2u(lane % 2u * 8u + i / 16u, depth), vec2u(depth, lane % 2u * 8u + i / 16u), right.is_value);
    let index = right.start + at.x * right.pitch + at.y / 8u;
    var run: vec4u;
    if (right.is_value) { run = v_tile[index]; } else { run = k_tile[index]; }
    let factor = unpack2x16float(select(left[0], left[1], depth > 7u)[depth / 2u % 4u])[depth % 2u];
    sums[i / 64u][i / 16u % 4u] += factor * unpack2x16float(run[at.y / 2u % 4u])[at.y % 2u];
  }
  return sums;
}
"""

ATTENTION_REWRITES = {
    r"subgroupMatrixLoad<subgroup_matrix_(\w+)<.*>\(&lines\[share\], ": r"load_\1(share, ",
    r"subgroupMatrixLoad<.*, (\w+)>\(&._tile, (.*)\);": r"Piece(\2, \1);",
    r"subgroupMatrixStore<row_major>\(&lines\[share\], ": "store_sums(share, ",
    r"subgroup_matrix_left<f16, 16, 16>": "array<vec4u, 2>",
}

REWRITES = {
    r"enable (subgroups|chromium\w+);|diagnostic\(.*|@builtin\(subgroup.*": "",
    r"subgroupMatrixLoad<.*, (\w+)>\(&\w+\[share\], (.*)\);": r"Piece(share, \2, \1);",
    r"subgroupMatrixStore<row_major>\(&a_slices\[a_share\], ": "store_sums(a_share, ",
    r"subgroup_matrix_(left|right)<f16, 16, 16>": "Piece",
    r"subgroup_matrix_result<f32, 16, 16>": "mat2x4f",
    r"let group = ": "lane = thread % 32u; let member = lane; let subgroup = thread / 32u; let group = ",
}


def rewritten(source):
    if "subgroupMatrixLoad" not in source:
        return source
    first, functions = (ATTENTION_REWRITES, ATTENTION_FUNCTIONS) if "k_tile" in source else ({}, FUNCTIONS)
    for pattern, replacement in (first | REWRITES).items():
        source = re.sub(pattern, replacement, source)
    return (source if "array<f16>" in source else source.replace("enable f16;", "")) + functions


@contextmanager
def matrices_on(device):
    """The device's own subgroup matrices if it has them, and the stand-in if not."""
    driver = device.backend.driver
    real = driver.create_pipeline
    change = str if MATRICES in driver.features else rewritten
    with mock.patch.object(driver, "create_pipeline", lambda source, written: real(change(source), written)):
        yield
