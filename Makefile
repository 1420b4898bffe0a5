PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PINNED := --quiet --constraint constraints.txt

# uv compiles no bytecode, so with this set each of the suite's processes would compile Torch and PyMC from source.
unexport PYTHONDONTWRITEBYTECODE

ifneq ($(shell $(PYTHON) -c 'import sys; print(sys.version_info >= (3, 14))' 2>/dev/null),True)
$(error ofg needs Python 3.14 or later, and `$(PYTHON)` is not that. Name one, as in `make demo PYTHON=python3.14`)
endif

.PHONY: demo test test-all lint bench docs

demo: $(VENV)/has-ofg
	@$(BIN)/python examples/defective_circuits.py

test: $(VENV)/has-dev
	$(BIN)/python -m pytest --numprocesses logical --dist worksteal -m 'not slow'

test-all: $(VENV)/has-dev
	$(BIN)/python -m pytest --numprocesses logical --dist worksteal

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-dev
	$(BIN)/python -m benchmarks

# Given the root itself, Sphinx would walk all of .venv and .platforms.
docs: $(VENV)/has-docs
	rm -rf build/pages && mkdir -p build/pages && cp -R README.md CHANGELOG.md LICENSE docs examples build/pages
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs build/pages build/docs

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-ofg: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install $(PINNED) --editable .
	@touch $@

# Torch is several GB, which uv installs in a fraction of pip's time.
$(VENV)/has-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install $(PINNED) uv
	$(BIN)/uv pip install $(PINNED) --python $(BIN)/python --editable '.[dev]'
	@touch $@ $(VENV)/has-ofg

$(VENV)/has-docs: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install $(PINNED) --editable '.[docs]'
	@touch $@ $(VENV)/has-ofg

include scripts/platforms.mk
