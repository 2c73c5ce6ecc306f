PYTHON ?= python3
VENV ?= .venv
# Each worker spends about ten seconds collecting, so more workers than cores only cost time.
WORKERS ?= 2
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# JAX's CUDA plugin gets an environment of its own, so that the other targets stay on the CPU.
GPU_VENV ?= .venv-gpu
CUDA ?= cuda12
# So does the oldest PyTorch that pyproject.toml allows.
OLD_TORCH_VENV ?= .venv-old-torch
OLD_TORCH := $(shell sed -n 's/.*"torch>=\([0-9.]*\)".*/\1/p' pyproject.toml)

.PHONY: install check check-gpu test test-all test-old-torch lint bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or newer is needed; try make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev,torch,bench]"
	touch $@

check: $(INSTALLED)
	$(BIN)/parity check -- -n$(WORKERS) --dist worksteal

$(GPU_VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[model]" "jax[$(CUDA)]"
	touch $@

check-gpu: $(GPU_VENV)/.installed
	$(GPU_VENV)/bin/python -m benchmarks.devices beside-gpu

test: $(INSTALLED)
	$(BIN)/pytest -n$(WORKERS) --dist loadgroup -m "not slow and not sweep"

$(OLD_TORCH_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(OLD_TORCH_VENV)
	$(OLD_TORCH_VENV)/bin/python -m pip install --quiet --no-compile --editable . pytest-timeout "torch==$(OLD_TORCH)"
	touch $@

test-old-torch: $(OLD_TORCH_VENV)/.installed
	$(OLD_TORCH_VENV)/bin/pytest $(patsubst %,tests/parity/pytorch/test_%.py,operations from_torch weights compiled)

test-all: $(INSTALLED) test-old-torch
	$(BIN)/pytest -n$(WORKERS) --dist loadgroup
	$(BIN)/parity check --profile all

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.cost large
