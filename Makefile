PYTHON ?= python3
BIN := .venv/bin
# Versions to hold pip to. The small CPU build of torch is enough for everything here.
PINS ?= torch==2.13.0

.PHONY: demo test test-wheel test-versions bench bench-gpu kills clean

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[demo]'
	touch $@

.venv/.full: .venv/.base
	$(BIN)/pip install -q $(PINS) -e '.[dev]'
	touch $@

demo: .venv/.base
	$(BIN)/python -m benchmarks.demo

test: .venv/.full
	bash .ci/servers
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/pytest -q

test-wheel:
	PYTHON=$(PYTHON) bash .ci/wheel

# The JAX tests on the newest JAX and Orbax, and on the oldest Orbax that we support.
test-versions:
	PYTHON=$(PYTHON) bash .ci/versions

bench: .venv/.full
	$(BIN)/pip install -q -e '.[bench]'
	bash .ci/servers
	$(BIN)/python -m benchmarks $(ONLY)

bench-gpu: .venv/.full
	$(BIN)/python -m benchmarks.accelerator
	$(BIN)/python -m benchmarks.cuda

kills: .venv/.full
	$(BIN)/python -m tests.store.kills 200

clean:
	rm -rf .venv .venv-* .tools build dist
