# Every target does its own set-up, in a virtual environment made with $(PYTHON).
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
BIN = $(VENV)/bin
# Versions to hold while installing, such as jax==0.10.2.
PINS ?=
INSTALL = $(BIN)/python -m pip install --quiet --no-compile $(PINS)

# Tests spend their time compiling small programs, so XLA is told not to optimise their machine code.
PYTEST = XLA_FLAGS=--xla_backend_optimization_level=0 OPENBLAS_NUM_THREADS=1 \
	$(BIN)/pytest -n 2 --dist=loadfile --no-loadscope-reorder

.PHONY: demo test test-thorough test-kernels test-notebooks test-slow test-peers test-gpu-programs lint bench

demo: $(VENV)/.package
	$(BIN)/jaxcnn train

test: $(VENV)/.test
	$(PYTEST)

test-thorough: $(VENV)/.test
	$(PYTEST) --dist=worksteal -m thorough

test-kernels: $(VENV)/.test
	$(PYTEST) tests/kernels tests/ops tests/compiler

test-notebooks: $(VENV)/.test
	$(BIN)/pytest -n 2 --nbmake notebooks

test-slow: $(VENV)/.test
	$(BIN)/pytest -m slow

test-peers: $(VENV)/.test $(VENV)/.bench
	$(BIN)/pytest tests/peers

test-gpu-programs: $(VENV)/.cuda
	PYTHONPATH=$(VENV)/cuda $(BIN)/python -m benchmarks.gpu_programs $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

# In a folder of its own, or JAX would look for a GPU in every other target.
$(VENV)/.cuda: $(VENV)/.test
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && \
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/cuda \
		jax-cuda13-pjrt==$$version jax-cuda13-plugin==$$version
	touch $@

$(VENV)/.test: $(VENV)/.package
	$(INSTALL) --editable '.[test]'
	touch $@

# OpenVINO's telemetry package reports usage, and OpenVINO runs without it.
$(VENV)/.bench: $(VENV)/.package
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python -m pip uninstall --quiet --yes openvino-telemetry
	touch $@
