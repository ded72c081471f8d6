PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.cfg $(wildcard $(addprefix parcomp/_native/*.,pyx pxd h))

.PHONY: demo test lint clean

demo: $(VENV)/.core
	$(BIN)/parcomp-opt --auto-parallel examples/mlp.mlir --devices 4
	$(BIN)/parcomp plan examples/mlp.mlir --devices 4 --train
	$(BIN)/parcomp verify examples/mlp.mlir --devices 4 --train
	$(BIN)/parcomp plan examples/resnet50.mlir | sed -n '1,5p; /^op /p; /^end_point/p'

test: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 $(PYTEST_FLAGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf $(VENV) build dist parcomp/_native/*.so parcomp/_native/*.cpp

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installing builds the extension, so a stamp older than its sources means that it is stale.
$(VENV)/.core: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.test: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	touch $@ $(VENV)/.core
