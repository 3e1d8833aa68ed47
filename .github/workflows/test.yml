name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          # 3.14 precompiles the site. The last one is `python3`.
          python-version: |
            3.14
            3.11
      # For Firefox.
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  native:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: windows-2025, package: "." }
          - { os: macos-15, package: ".[ane]" } # Apple silicon
    name: ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      LINMAT_REQUIRE_DEVICES: cpu,webgpu,webgpu-default-limits
      # The tests read UTF-8 files, and Windows defaults to a code page.
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install -r requirements-dev.txt "${{ matrix.package }}"
      - run: linmat info
      - run: python -m pytest tests/conformance tests/integration tests/unit
