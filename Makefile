PYTHON ?= python3
VENV ?= .venv
# Extra arguments for pytest, as in `make test ARGS="-k fallback"`.
ARGS ?=

BIN := $(VENV)/bin
SOURCE := service clients/python/tpu_discovery launcher
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
LOCK := .tools/uv/bin/uv pip compile --quiet --universal --generate-hashes --custom-compile-command "make lock"

.DEFAULT_GOAL := help
.PHONY: help demo test test-slow lint test-interop test-faults bench lock

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-13s %s\n", $$1, $$2 }' Makefile

demo: $(VENV)/.runtime ## Serve a sample fleet, on TPU_DISCOVERY_BIND or 127.0.0.1:8400
	@$(BIN)/python -m compileall -q $(SOURCE)
	@exec $(BIN)/tpu-discovery serve --demo

test: $(VENV)/.dev ## Run the quick tests
	@$(BIN)/python -m compileall -q $(SOURCE)
	$(BIN)/pytest -n 6 -m "not slow" $(ARGS)

test-slow: $(VENV)/.dev ## Run the long property runs, real waits and huge inputs
	@$(BIN)/python -m compileall -q $(SOURCE)
	$(BIN)/pytest -n 4 -m slow $(ARGS)

lint: $(VENV)/.dev ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-interop: $(VENV)/.dev ## Test installs and other programs; needs git and micromamba
	$(BIN)/python scripts/tools.py interop
	$(BIN)/pytest -n 2 --dist loadfile --timeout 900 tests/interop $(ARGS)
	$(if $(ARGS),,PATH="$(CURDIR)/.tools/shells/bin:$$PATH" $(BIN)/pytest tests/client/other_shells.py)

test-faults: $(VENV)/.dev ## Check every answer of two replicas through faults; needs Linux. ARGS=--short is brief
	$(BIN)/python -m tests.faults $(ARGS)

bench: $(VENV)/.dev ## Measure beside etcd, Consul and nginx; needs Linux, two cores and micromamba
	$(BIN)/python scripts/tools.py bench
	@$(BIN)/python -m compileall -q $(SOURCE)
	$(BIN)/python -m benchmarks $(ARGS)

lock: | $(BIN)/pip ## Bring requirements*.txt in line with pyproject.toml; UPGRADE=1 takes newer releases
	$(BIN)/python scripts/tools.py lock
	$(LOCK) $(if $(UPGRADE),--upgrade) --python-version 3.11 pyproject.toml -o requirements.txt
	$(LOCK) $(if $(UPGRADE),--upgrade) --python-version 3.11 --group dev -c requirements.txt -o requirements-dev.txt
	$(LOCK) $(if $(UPGRADE),--upgrade) --python-version 3.9 --group py39 -o requirements-py39.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "tpu-discovery needs Python 3.11 or later, but $(PYTHON) gives: $$($(PYTHON) --version 2>&1)" >&2; \
		echo "Name a newer one, as in: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml requirements.txt clients/python/tpu_discovery/_version.py | $(BIN)/pip
	$(PIP) install --no-deps --require-hashes -r requirements.txt
	$(PIP) install --no-deps --editable .
	@touch $@

$(VENV)/.dev: requirements-dev.txt $(VENV)/.runtime
	$(PIP) install --no-deps --require-hashes -r requirements-dev.txt
	@touch $@
