# Each target makes the virtual environment that it needs. `make test PYTHON=python3.12` picks the Python.
PYTHON ?= python3
VENV := .venv-$(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
OLDEST := $(VENV)-oldest
BIN := $(VENV)/bin
export TF_CPP_MIN_LOG_LEVEL ?= 3

.PHONY: demo test test-onednn test-slow differential accuracy test-oldest test-install lint docs bench clean

demo: $(VENV)/.has-base
	$(BIN)/python examples/resnet_relu.py
	$(BIN)/python examples/likelihood.py
	$(BIN)/python examples/search.py
	$(BIN)/python examples/profile_alexnet.py

# Each process starts on half of the files, so that few of them pay twice for what their tests share.
PYTEST := -m pytest -n 2 --dist worksteal
TESTING := $(VENV)/.has-test $(VENV)/.has-onnx $(VENV)/.has-xprof

test: $(TESTING)
	$(BIN)/python $(PYTEST) $(ARGS)

# oneDNN is on by default on some processors and off on others, and its fused kernels differ.
# This includes the large models, which `make test` leaves out.
REAL_GRAPHS = $(shell grep -rl --include='test_*.py' real_graphs tests)
test-onednn: $(TESTING)
	TF_ENABLE_ONEDNN_OPTS=0 $(BIN)/python $(PYTEST) -m '' $(REAL_GRAPHS)
	TF_ENABLE_ONEDNN_OPTS=1 $(BIN)/python $(PYTEST) -m '' $(REAL_GRAPHS)

test-slow: $(TESTING)
	$(BIN)/python $(PYTEST) -m slow $(ARGS)

PROGRAMS ?= 2000
differential: $(VENV)/.has-test
	$(BIN)/python -m tests.differential.run $(PROGRAMS)

accuracy: $(VENV)/.has-test
	$(BIN)/python -m tests.differential.accuracy $(ARGS)

test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/python $(PYTEST) $(ARGS)

test-install:
	PYTHON=$(PYTHON) bash .ci/check-install

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build --strict

# Some benchmarks need public data (METATF_DATA) or pretrained models (METATF_MODELS). See docs/figures.md.
BENCH ?= rewriters scaling overheads inference inference_cost freezing command converters search eight_schools posteriors gym
bench: $(VENV)/.has-bench
	set -e; for name in $(BENCH); do $(BIN)/python -m benchmarks.$$name; done

clean:
	rm -rf .venv-* build dist site *.egg-info

$(VENV)/.has-base: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.has-%: $(VENV)/.has-base
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

$(OLDEST)/.ready: setup.cfg
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet uv
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST)/bin/python --resolution lowest-direct --editable '.[test]'
	touch $@
