# Each target makes the virtual environment, and installs into it just what that target needs.
PYTHON ?= python3
PYTHONS ?= python3.13
VENV ?= .venv
BIN := $(VENV)/bin
OTHER := $(VENV)-other
TESTING := hypothesis pytest pytest-timeout pytest-xdist safetensors

.PHONY: test quick lint format docs installs versions demo bench torture

test: lint docs $(VENV)/distilgpt2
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

docs: $(VENV)/has-dev
	$(BIN)/mkdocs build --strict --quiet

installs:
	$(PYTHON) tools/installs.py $(ARGS)

# The lowest NumPy that pyproject.toml allows, with PyTorch; then other interpreters, without it.
versions:
	$(PYTHON) -m venv --clear $(OTHER)
	$(OTHER)/bin/pip install --quiet --no-compile -e . numpy==1.26.0 \
		$$(for name in torch $(TESTING); do grep "^$$name==" constraints.txt; done)
	$(OTHER)/bin/pytest -q -n 2 -m "not slow" tests/core tests/format
	for python in $(PYTHONS); do \
		$$python -m venv --clear $(OTHER) && \
		$(OTHER)/bin/pip install --quiet --no-compile -c constraints.txt -e . $(TESTING) && \
		$(OTHER)/bin/pytest -q -n 2 -m "not slow" tests/core/test_round_trip.py tests/faults || exit 1; \
	done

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
