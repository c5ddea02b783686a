# Each target makes the virtual environment, and installs into it just what that target needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test quick lint format demo bench torture

test: lint $(VENV)/distilgpt2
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

# The examples' pretrained model. It is fetched here so that the tests need no network.
$(VENV)/distilgpt2: | $(VENV)/has-dev
	$(BIN)/python -c "import huggingface_hub as hub; hub.snapshot_download('distilbert/distilgpt2', \
		allow_patterns=['*config.json', 'tokenizer.json', 'vocab.json', 'merges.txt', 'model.safetensors'])"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@
