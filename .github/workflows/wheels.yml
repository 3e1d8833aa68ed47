name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make wheels
      - name: Install the wheel for Pyodide in a browser
        run: |
          python -m tools.prepare npm chromium
          .venv/bin/python -m pytest tests/e2e/test_wheels.py -k pyodide
      - uses: actions/upload-artifact@v5
        with:
          name: wheels
          path: dist/*.whl

  test:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, tag: manylinux_2_17_x86_64 }
          - { os: ubuntu-24.04-arm, tag: manylinux_2_17_aarch64 }
          - { os: macos-15-intel, tag: macosx_11_0_x86_64 }
          - { os: macos-15, tag: macosx_11_0_arm64 }
          - { os: windows-2025, tag: win_amd64 }
          - { os: windows-11-arm, tag: win_arm64 }
    name: ${{ matrix.tag }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    env:
      # WebGPU is tested too, where the runner has an adapter.
      LINMAT_REQUIRE_DEVICES: cpu
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: actions/download-artifact@v5
        with:
          name: wheels
          path: dist
      - run: python -m pip install dist/*-${{ matrix.tag }}.whl pytest hypothesis
      - name: Check that the compiled kernels load
        run: python -W error::RuntimeWarning -c "import linmat as lm; print(lm.fwht([1.0, 2.0], device='cpu'), lm.devices())"
      - run: python -m pytest tests/conformance
