PYTHON ?= python3
VENV ?= .venv
LOWEST_VENV ?= .venv-lowest
BIN := $(VENV)/bin
LOWEST_BIN := $(LOWEST_VENV)/bin
PYTEST_OPTIONS ?= -q -n auto --maxprocesses 4 --dist worksteal
PIP_OPTIONS ?=

# The installer of torch. On Linux, pip takes a CUDA build of several GB, unless its index has a CPU build.
# For the CPU build, install uv and set TORCH_INSTALL="uv pip install --torch-backend cpu".
TORCH_INSTALL ?= pip install $(PIP_OPTIONS)

# Creates the venv $(1) with the pinned torch in it.
define create_venv
$(PYTHON) -m venv $(1)
. $(1)/bin/activate && $(TORCH_INSTALL) -q -c constraints.txt torch
endef

.PHONY: demo test test-lowest lint docs benchmarks

demo: $(VENV)/.runtime
	$(BIN)/safegym demo

test: $(VENV)/.dev
	$(BIN)/pytest $(PYTEST_OPTIONS)

test-lowest: $(LOWEST_VENV)/.lowest
	$(LOWEST_BIN)/pytest $(PYTEST_OPTIONS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

benchmarks: $(VENV)/.dev
	$(BIN)/pip install -q -c constraints.txt -r benchmarks/requirements.txt
	$(BIN)/python -m benchmarks

$(VENV)/.runtime: pyproject.toml constraints.txt
	$(call create_venv,$(VENV))
	$(BIN)/pip install $(PIP_OPTIONS) -q -c constraints.txt -e .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/pip install $(PIP_OPTIONS) -q -c constraints.txt -e ".[dev]"
	touch $@

# Each dependency and extra is at its lower bound. torch, whose bound is SB3's, stays at the pinned version.
$(LOWEST_VENV)/.lowest: pyproject.toml constraints.txt .ci/lower_bounds.py
	mkdir -p $(LOWEST_VENV)
	$(PYTHON) .ci/lower_bounds.py > $(LOWEST_VENV)/lower-bounds.txt
	$(call create_venv,$(LOWEST_VENV))
	$(LOWEST_BIN)/pip install -q -r $(LOWEST_VENV)/lower-bounds.txt -e . hypothesis pygame-ce pytest pytest-xdist
	touch $@
