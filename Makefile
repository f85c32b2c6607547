# Every target does its own set-up, in a virtual environment made with $(PYTHON).
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
BIN = $(VENV)/bin
# Versions to hold while installing, such as jax==0.10.2.
PINS ?=
INSTALL = $(BIN)/python -m pip install --quiet --no-compile $(PINS)

# Without bytecode, each process that a test starts would spend seconds on its imports.
unexport PYTHONDONTWRITEBYTECODE
# Tests spend their time compiling small programs, so XLA is told not to optimise their machine code.
TEST_FLAGS = XLA_FLAGS=--xla_backend_optimization_level=0 OPENBLAS_NUM_THREADS=1
PYTEST = $(TEST_FLAGS) $(BIN)/pytest -n 2 --dist=loadfile --no-loadscope-reorder

# An aarch64 Python, and the emulator that runs it and the processes that it starts.
ARM = $(CURDIR)/.venv-arm
CONDA_CREATE = micromamba create --quiet --yes --override-channels --channel conda-forge
QEMU = $(ARM)/qemu/bin/qemu-execve-aarch64
ARM_PYTHON = QEMU_EXECVE=$(QEMU) QEMU_CPU=neoverse-n1 QEMU_LD_PREFIX=$(ARM)/python/aarch64-conda-linux-gnu/sysroot \
	PYTHONPATH=$(CURDIR) NUMBA_CACHE_DIR=$(ARM)/numba $(QEMU) $(ARM)/python/bin/python

.PHONY: demo test test-thorough test-kernels test-notebooks test-slow test-peers test-gpu-programs test-arm lint bench

demo: $(VENV)/.package
	$(BIN)/jaxcnn train

test: $(VENV)/.test
	$(PYTEST)

test-thorough: $(VENV)/.test
	$(PYTEST) --dist=worksteal -m thorough

test-kernels: $(VENV)/.test
	$(PYTEST) -m 'not slow' tests/kernels tests/ops tests/compiler --ignore=tests/kernels/test_processes.py

test-notebooks: $(VENV)/.test
	$(BIN)/pytest -n 2 --nbmake notebooks

test-slow: $(VENV)/.test
	$(BIN)/pytest -m slow

test-peers: $(VENV)/.test $(VENV)/.bench
	$(BIN)/pytest tests/peers

test-gpu-programs: $(VENV)/.cuda
	PYTHONPATH=$(VENV)/cuda $(BIN)/python -m benchmarks.gpu_programs $(ARGS)

# Left out: the tests that compile the kernels anew in each process, run this machine's c++ or limit memory,
# which QEMU ignores.
test-arm: ARGS ?= -n 2 --dist=worksteal tests/kernels --ignore=tests/kernels/test_processes.py \
	-k 'not structs and not out_of_memory' tests/ops/test_convolution.py::test_the_convolutions_of_real_models
test-arm: $(ARM)/.ready
	HYPOTHESIS_PROFILE=emulated $(TEST_FLAGS) $(ARM_PYTHON) -m pytest $(ARGS)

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

# Needs x86-64 Linux and micromamba. pip takes a wheel only if its platform is named.
$(ARM)/.ready: pyproject.toml
	rm -rf $(ARM)
	$(CONDA_CREATE) --prefix $(ARM)/qemu qemu-execve-aarch64
	$(CONDA_CREATE) --prefix $(ARM)/python --platform linux-aarch64 --no-pyc \
		python=$(PYTHON_VERSION) libstdcxx sysroot_linux-aarch64=2.34
	$(PYTHON) -m venv $(ARM)/pip
	$(ARM)/pip/bin/python -m pip install --quiet --only-binary=:all: \
		--target $(ARM)/python/lib/python$(PYTHON_VERSION)/site-packages \
		$(patsubst %,--platform manylinux%_aarch64,2014 $(addprefix _2_,$(shell seq 17 34))) \
		. hypothesis pytest pytest-xdist scipy
	touch $@
