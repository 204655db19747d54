PYTHON ?= python3
BIN := .venv/bin
BENCH ?= job transfer scale feeding extraction runtimes device linear linear_scale small_data \
	signatures fit fine_tuning students review classifiers bucket rehearsal driver_memory

.PHONY: install run test test-fast test-cluster test-gpu lint bench

install: .venv/installed

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=/path/to/python")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[heic,dev]'
	touch $@

run: install
	$(BIN)/python jobs/muldip.py --config configs/demo.yaml

test: install
	$(BIN)/python -m pytest -m "not slow and not gpu"

test-fast: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 -m "not ray and not integration and not slow and not gpu"

test-cluster: install
	$(BIN)/python -m pytest -m slow

test-gpu: install
	$(BIN)/python -m pytest -m gpu

bench: install
	set -e; for name in $(BENCH); do $(BIN)/python -m benchmarks.$$name; done

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
