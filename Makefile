PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# A command to run Python through, such as a sandbox. Set-up is not run through it.
WRAP ?=
# Tests start many processes, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup train test-unit test test-slow test-all test-hardware test-oldest test-hub test-install wheel lint horovod benchmark

setup: $(VENV)/.ready

# Compiled bytecode halves the time that each worker takes to import TensorFlow.
$(VENV)/.ready: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("raydist needs Python 3.11 or newer: make PYTHON=..." if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
		--constraint constraints.txt --editable '.[examples,mlflow,benchmarks,dev]'
	@touch $@

train: setup
	$(WRAP) $(BIN)/python jobs/digits.py $(ARGS)

# tests/conftest.py describes the tiers, and which tests each target takes.
test-unit: setup
	$(WRAP) $(BIN)/python -m pytest -m 'not slow' --hypothesis-profile brief $(ARGS) --tiers unit

test: setup
	$(WRAP) $(BIN)/python tests/run.py -m 'not (slow or oldest or hardware or hub)' $(ARGS)

test-slow: setup
	$(WRAP) $(BIN)/python tests/run.py -m slow $(ARGS)

# Quicker than the two in turn, since they share workers and the oracle's results.
test-all: setup
	$(WRAP) $(BIN)/python tests/run.py -m 'not (oldest or hardware or hub)' $(ARGS)

test-hardware: setup
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt 'tensorflow[and-cuda]'
	$(WRAP) $(BIN)/python -m pytest -m hardware $(ARGS)

# The exactness tests, on the oldest Keras that pyproject.toml allows.
test-oldest: setup
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --no-deps \
		--target $(VENV)/oldest/site-packages keras==3.15.0
	PYTHONPATH=$(CURDIR)/$(VENV)/oldest/site-packages $(WRAP) $(BIN)/python -m pytest -m oldest tests/workers/test_same_answer.py $(ARGS)

# KerasHub needs an older Keras, so it gets an environment of its own.
test-hub: setup
	$(PYTHON) -m venv .venv-hub
	$(BIN)/uv pip install --quiet --python .venv-hub/bin/python --compile-bytecode \
		--editable '.[examples,hub,dev]'
	.venv-hub/bin/python -c 'import huggingface_hub as hub; hub.snapshot_download("timm/resnet18.a1_in1k", allow_patterns=["*.json", "*.safetensors"])'
	$(WRAP) .venv-hub/bin/python -m pytest -m hub tests/long/test_jobs.py $(ARGS)

# The README's example, installed from a wheel and from git, away from this checkout.
test-install: wheel
	WRAP='$(WRAP)' .ci/installed

wheel: setup
	$(BIN)/uv build --quiet --wheel --python $(BIN)/python

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Horovod's last release needs Python 3.11, an old TensorFlow, CMake and a C++ compiler.
horovod: .venv-horovod/bin/horovodrun

.venv-horovod/bin/horovodrun:
	$(PYTHON) -m venv .venv-horovod
	.venv-horovod/bin/pip install --quiet tensorflow==2.15.1 'setuptools<70' wheel packaging 'numpy<2'
	HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITH_GLOO=1 HOROVOD_WITHOUT_MPI=1 \
		.venv-horovod/bin/pip install --quiet --no-build-isolation horovod==0.28.1

benchmark: setup
	$(WRAP) $(BIN)/python benchmarks/run.py $(ARGS)
