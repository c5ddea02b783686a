# Each target makes the virtual environment, and installs into it just what that target needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test quick lint format demo bench torture

test: lint
	$(BIN)/pytest -q -n 2

quick: $(VENV)/has-dev
	$(BIN)/pytest -q -n 2 -m "not slow"

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/has-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

demo: $(VENV)/has-demo
	$(BIN)/python examples/demo.py

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

torture: $(VENV)/has-torture
	$(BIN)/python -m torture $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@
