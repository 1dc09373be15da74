PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint requirements.lock --editable
TEST_PACKAGES := ibsim-utils libumad2sim0 opensm infiniband-diags prometheus ethtool iproute2 git

.PHONY: demo test lint scorecard lock

demo: .venv/.product
	$(BIN)/fabwatch demo

test: .venv/.tools
	@.ci/install-packages $(TEST_PACKAGES) || echo "The tests that need them will be skipped."
	$(BIN)/pytest

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

scorecard: .venv/.tools
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m tests.benchmarks.scorecard

# Needs uv.
lock:
	uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.lock

.venv/.product: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fabwatch needs Python 3.11 or later")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || .ci/install-packages python3-venv
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	@touch $@

.venv/.tools: .venv/.product
	$(INSTALL) '.[dev]'
	@touch $@
