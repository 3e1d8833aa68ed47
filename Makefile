PYTHON ?= python3
PREPARE := $(PYTHON) -m tools.prepare
BIN := .venv/bin
WORKERS ?= 2

# What any change to the core can break. Browsers, PyTorch, Dask, compilers and sweeps of kernel variants are left out.
QUICK := $(patsubst %,tests/conformance/test_%.py,arrays capture executors file_weights hadamard input layers \
             moving products recovery scalars take) \
         $(patsubst %,tests/unit/test_%.py,boundaries cuda_plan interface interop released_pickles safetensors view)

# `make test` gets the compiler before it builds the site.
.NOTPARALLEL:
.PHONY: help venv compiler site playground wheels quick test lint clean

help:
	@echo "make playground  build the JupyterLite site and serve it (PORT=8000)"
	@echo "make site        build the site into lite/_output"
	@echo "make compiler    get Python 3.14 through micromamba, so that the site is precompiled"
	@echo "make wheels      build a wheel for each platform into dist (ARGS=pyodide for one)"
	@echo "make quick       run the core's tests on the CPU and one WebGPU target, for use between commits"
	@echo "make test        run every test (WORKERS=2; ARGS='-k hadamard' goes to pytest)"
	@echo "make lint        run ruff, mypy and import-linter"
	@echo "make clean       remove the built site and its downloads"

venv:
	@$(PREPARE) venv

compiler: venv
	@$(BIN)/python -m lite.precompile

site: venv
	@$(PREPARE) npm
	@$(BIN)/python -m lite.build

playground: site
	@$(BIN)/python -m lite.serve $(if $(PORT),--port $(PORT))

wheels: venv
	@$(BIN)/python -m tools.wheels $(ARGS)

quick: venv
	LINMAT_TEST_DEVICES=cpu,webgpu-default-limits LINMAT_REQUIRE_DEVICES=cpu \
	    $(BIN)/python -m pytest -q -n $(WORKERS) --dist loadfile $(QUICK) $(ARGS)

test: compiler site
	@$(PREPARE) git chromium webkit vulkan torch firefox
	LINMAT_REQUIRE_DEVICES=cpu,webgpu,webgpu-apple-limits,webgpu-default-limits \
	    $(BIN)/python -m pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder --durations 20 $(ARGS)

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=playground $(BIN)/lint-imports --no-cache

clean:
	rm -rf lite/_output lite/.cache
