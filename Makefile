PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
TEST_PACKAGES := ibsim-utils libumad2sim0 opensm infiniband-diags prometheus ethtool iproute2 git

.PHONY: demo test lint lock

demo: $(READY)
	$(BIN)/fabwatch demo

test: $(READY)
	@.ci/install-packages $(TEST_PACKAGES) || echo "The tests that need them will be skipped."
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# Needs uv.
lock:
	uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.lock

$(READY): pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fabwatch needs Python 3.11 or later")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || .ci/install-packages python3-venv
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[dev]'
	@touch $@
