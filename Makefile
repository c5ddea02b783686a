# Each target makes the virtual environment, and installs into it just what that target needs.
PYTHON ?= python3
# For `versions`. If these have no PyTorch of their own, pip fetches one.
OLDEST ?= python3.11
PYTHON_3_12 ?= python3.12
NEWEST ?= python3.14
# TorchRL's prioritized samplers need a release that was built for the PyTorch of `NEWEST`.
TORCHRL ?= torchrl==0.11.1 tensordict==0.11.0
VENV ?= .venv
BIN := $(VENV)/bin
OTHER := $(VENV)-other
TESTING := hypothesis pytest pytest-timeout pytest-xdist safetensors
# Without bytecode, each of the tests' processes would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test gpu matrices quick lint format docs installs versions lowest-numpy oldest oldest-trainers python-3.12 newest demo bench torture

test: lint docs $(VENV)/distilgpt2 $(VENV)/no-deps
	$(BIN)/pytest -q -n 2 --durations=10 -m "not matrix"

matrices: $(VENV)/distilgpt2 $(VENV)/no-deps
	$(BIN)/pytest -q -n 2 --durations=10 -m matrix

# Needs a CUDA device, and builds of PyTorch and JAX for it. It installs nothing.
gpu:
	$(PYTHON) -c "import torch; torch.cuda.init()"
	$(PYTHON) -m pytest -q -n 8 tests/gpu
	$(PYTHON) -m benchmarks.gpu $(ARGS)

quick: $(VENV)/has-dev
	$(BIN)/pytest -q -n 2 -m "not slow and not matrix"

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

versions: lowest-numpy oldest oldest-trainers python-3.12 newest

lowest-numpy:
	$(PYTHON) -m venv --clear $(OTHER)
	$(OTHER)/bin/pip install --quiet --no-compile -e . numpy==1.26.0 \
		$$(for name in torch $(TESTING); do grep "^$$name==" constraints.txt; done)
	$(OTHER)/bin/pytest -q -n 2 -m "not slow" tests/core tests/format

# The oldest frameworks that pyproject.toml admits. Then checkpoints pass to them and back.
oldest: $(VENV)/has-dev
	$(OLDEST) -m venv --clear --system-site-packages $(OTHER)
	$(OTHER)/bin/pip install --quiet --no-compile -c constraints-oldest.txt \
		-e ".[formats,jax,keras,tensorflow,torch]" $(TESTING) \
		dm-sonnet equinox flax grain tensorboard tensorflow-probability tf-keras torchdata
	$(OTHER)/bin/pytest -q -n 2 -rs -m "not slow" tests/test_tracing.py \
		$(addprefix tests/,core format jax keras optim pytorch snapshots tensorflow)
	$(OTHER)/bin/pytest -q -n 2 -rs -m slow tests/jax tests/keras/test_callback.py \
		tests/keras/test_inputs.py tests/test_conformance.py tests/test_tracing.py \
		$(addprefix tests/snapshots/test_,jax.py pytorch_loaded.py pytorch_tracing.py)
	$(OTHER)/bin/pytest -q -n 2 tests/ranks/test_agreement.py -k "any_rank or groups or damage"
	KERAS_BACKEND=jax $(OTHER)/bin/pytest -q -n 2 tests/keras/test_callback.py -k "feed or signal"
	$(BIN)/python -m tests.support.crossing $(OTHER)/newest
	$(OTHER)/bin/python -m tests.support.crossing $(OTHER)/oldest $(OTHER)/newest
	$(BIN)/python -m tests.support.crossing $(OTHER)/newest $(OTHER)/oldest

# The oldest trainers that pyproject.toml admits. The oldest Lightning and Flax exclude each other.
oldest-trainers:
	$(OLDEST) -m venv --clear --system-site-packages $(OTHER)
	$(OTHER)/bin/pip install --quiet --no-compile -c constraints-oldest.txt \
		-e ".[cloud,lightning,sb3,transformers]" $(TESTING) datasets omegaconf peft tensorboard
	$(OTHER)/bin/pytest -q -n 2 -rs -k "not keras" $(addprefix tests/trainers/test_,accelerate.py \
		lightning_*.py start_hooks.py trainer.py trainer_hooks.py trainer_stock.py versions.py)
	$(OTHER)/bin/pytest -q -n 2 -k "not box2d" tests/rl/test_sb3.py tests/rl/test_sb3_private.py

# Its bytecode differs from that of both the oldest and the newest Python.
python-3.12:
	$(PYTHON_3_12) -m venv --clear $(OTHER)
	$(OTHER)/bin/pip install --quiet --no-compile -c constraints.txt -e . $(TESTING)
	$(OTHER)/bin/pytest -q tests/proof/test_loops.py tests/core/test_round_trip.py

# The newest Python: with no framework, and then with PyTorch.
newest:
	$(NEWEST) -m venv --clear $(OTHER)
	$(OTHER)/bin/pip install --quiet --no-compile -c constraints.txt -e . $(TESTING)
	$(OTHER)/bin/pytest -q -n 2 -m "not slow" tests/core/test_round_trip.py tests/faults
	$(NEWEST) -m venv --upgrade --system-site-packages $(OTHER)
	$(OTHER)/bin/pip install --quiet --no-compile -e ".[torch]" $$(grep "^tqdm==" constraints.txt)
	$(OTHER)/bin/pytest -q -n 2 -rs -m "not slow" tests/core tests/pytorch \
		$(addprefix tests/loop/test_,breaks.py run.py shapes.py)
	$(OTHER)/bin/pip install --quiet --no-compile $(TORCHRL)
	$(OTHER)/bin/python -c "import torch, torchrl._torchrl"
	$(OTHER)/bin/pytest -q tests/rl/test_torchrl.py -k "priorit and not new"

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

# These two ask for torchvision, which the tests do not need. The dev extra has the rest.
$(VENV)/no-deps: constraints.txt | $(VENV)/has-dev
	$(BIN)/python -m pip install --quiet --no-deps -c constraints.txt litdata timm
	touch $@

# With these variables, installing DeepSpeed compiles nothing and looks for no GPU.
$(VENV)/has-%: pyproject.toml constraints.txt | $(BIN)/python
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(BIN)/python -m pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@
