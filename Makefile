PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
PYTEST := $(BIN)/pytest -n 2 --dist loadfile
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
export PATH := $(PATH):$(CURDIR)/.venv/seaweedfs/bin

.PHONY: run test test-all lint bench s3-server

# Train, validate and test the project in this folder.
run: .venv/installed
	$(BIN)/treadle run

test: .venv/installed-dev s3-server
	$(PYTEST) -m "not soak"

# Also the long soaks.
test-all: .venv/installed-dev s3-server
	$(PYTEST)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Measure everything beside its peers, and rewrite the tables in docs/performance.md.
bench: .venv/installed-bench
	$(BIN)/python -m benchmarks --write

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv; torch makes this take a few minutes."
	$(PIP) --editable .
	@touch $@

.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv; torch makes this take a few minutes."
	$(PIP) --editable ".[$*]"
	@touch $@ .venv/installed

# The S3 tests use a real server, SeaweedFS. Without one, they are skipped.
s3-server: | $(BIN)/pip
ifneq ($(CONDA),)
	@command -v weed >/dev/null || $(CONDA) create --quiet --yes --prefix $(CURDIR)/.venv/seaweedfs --channel conda-forge seaweedfs
endif
