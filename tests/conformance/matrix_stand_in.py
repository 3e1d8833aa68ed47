"""Subgroup matrices in plain WGSL, so that a device without them can still run the rest of gemm_matrices.wgsl."""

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
    for pattern, replacement in REWRITES.items():
        source = re.sub(pattern, replacement, source)
    return (source if "array<f16>" in source else source.replace("enable f16;", "")) + FUNCTIONS


@contextmanager
def matrices_on(device):
    """The device's own subgroup matrices if it has them, and the stand-in if not."""
    driver = device.backend.driver
    real = driver.create_pipeline
    change = str if MATRICES in driver.features else rewritten
    with mock.patch.object(driver, "create_pipeline", lambda source, written: real(change(source), written)):
        yield
