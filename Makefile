# Every target does its own set-up, in a virtual environment made with $(PYTHON).
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-kernels test-notebooks test-slow test-peers lint bench

demo: $(VENV)/.package
	$(BIN)/jaxcnn train

test: $(VENV)/.test
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

test-kernels: $(VENV)/.test
	$(BIN)/pytest --numprocesses=2 --dist=loadfile tests/kernels tests/ops -k "not another_target and not nowhere_to_cache"

test-notebooks: $(VENV)/.test
	$(BIN)/pytest --numprocesses=2 --nbmake notebooks

test-slow: $(VENV)/.test
	$(BIN)/pytest -m slow

test-peers: $(VENV)/.test $(VENV)/.bench
	$(BIN)/pytest tests/peers

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable .
	touch $@

$(VENV)/.test $(VENV)/.bench: $(VENV)/.%: $(VENV)/.package
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	touch $@
