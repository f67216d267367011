# Each target sets up .venv first. EXTRAS=dev,cuda adds the CUDA backend.
PYTHON ?= python3
EXTRAS ?= dev
BIN := .venv/bin
READY := .venv/ready-$(EXTRAS)

.PHONY: setup run quick test lint bench

run: $(READY)
	$(BIN)/mesh run --steps 100000

setup: $(READY)

quick: lint
	$(BIN)/python -m pytest -p tests.project.quick -n 2 --dist worksteal -q -rfE

test: $(READY)
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p mesh -p bench

bench: $(READY)
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python -m bench

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@
