PYTHON ?= python3
PREPARE := $(PYTHON) -m tools.prepare
BIN := .venv/bin
WORKERS ?= 2

.PHONY: help venv site playground test lint clean

help:
	@echo "make playground  build the JupyterLite site and serve it (PORT=8000)"
	@echo "make site        build the site into lite/_output"
	@echo "make test        run every test (ARGS='-k hadamard' goes to pytest)"
	@echo "make lint        run ruff and mypy"
	@echo "make clean       remove the built site and its downloads"

venv:
	@$(PREPARE) venv

site: venv
	@$(PREPARE) npm
	@$(BIN)/python -m lite.build

playground: site
	@$(BIN)/python -m lite.serve $(if $(PORT),--port $(PORT))

test: site
	@$(PREPARE) git chromium vulkan
	LINMAT_REQUIRE_DEVICES=cpu,webgpu,webgpu-apple-limits,webgpu-default-limits \
	    $(BIN)/python -m pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder --durations 20 $(ARGS)

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf lite/_output lite/.cache
