PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint requirements.lock --editable
# Tests wait a good deal, so there are more workers than a small machine has cores.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder
TEST_PACKAGES := ibsim-utils libumad2sim0 opensm infiniband-diags prometheus ethtool iproute2 git \
	slurmctld slurmd slurm-client slurmrestd slurm-wlm-jwt-plugin openssl lldpd mstflint \
	prometheus-alertmanager prometheus-node-exporter prometheus-snmp-exporter snmpsim mosquitto \
	chromium gnumeric systemd logrotate rsyslog systemd-journal-remote xz-utils

.PHONY: demo quick test test-bytecode test-programs crash-test lint scorecard impact-score action-score fleet-score risk-score bench generated lock

demo: .venv/.product
	$(BIN)/fabwatch demo

quick: lint
	FABWATCH_SKIP_PROGRAMS=1 $(PYTEST) --quiet -r fE -m "not slow" \
		--ignore tests/benchmarks --ignore tests/deploy --ignore tests/integration

test: .venv/.tools test-programs
	@$(BIN)/python -m compileall -q fabwatch exporters rules
	$(PYTEST) --durations 20

# Where Python is told to write no bytecode, each worker would compile all the tests again.
test-bytecode: .venv/.tools
	@-PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --collect-only >/dev/null

test-programs:
	@.ci/install-packages $(TEST_PACKAGES) || echo "The tests that need them will be skipped."
	@.ci/install-tools || echo "The tests that need them will be skipped."

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# `test` runs these with 20 kills each.
crash-test: .venv/.tools test-programs
	FABWATCH_KILLS=50 $(PYTEST) tests/integration/test_crashes.py tests/integration/test_isolation_crashes.py

scorecard: .venv/.tools
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m tests.benchmarks.scorecard

impact-score: .venv/.tools
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m tests.benchmarks.impact_score

action-score: .venv/.tools
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m tests.benchmarks.actions

fleet-score: .venv/.tools
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m tests.benchmarks.fleet_score

risk-score: .venv/.tools
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m tests.benchmarks.risk_score

bench: .venv/.tools
	@$(BIN)/python -m compileall -q fabwatch exporters rules
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m tests.benchmarks.speed $(ONLY)

# The dashboards, and the reference pages of the manual.
generated: .venv/.tools
	$(BIN)/python -m deploy.grafana.generator
	$(BIN)/python -m tests.tools.metric_reference
	$(BIN)/python -m tests.tools.config_reference
	$(BIN)/python -m tests.tools.compat_rules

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
