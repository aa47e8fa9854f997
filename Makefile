# Each target makes the virtual environment that it needs. `make test PYTHON=python3.12` picks the Python.
PYTHON ?= python3
VENV := .venv-$(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
OLDEST := $(VENV)-oldest
BIN := $(VENV)/bin
export TF_CPP_MIN_LOG_LEVEL ?= 3

.PHONY: demo test test-oldest test-install lint docs bench clean

demo: $(VENV)/.has-base
	$(BIN)/python examples/resnet_relu.py
	$(BIN)/python examples/likelihood.py
	$(BIN)/python examples/profile_alexnet.py

test: $(VENV)/.has-test $(VENV)/.has-xprof
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/python -m pytest -n 2 $(ARGS)

test-install:
	PYTHON=$(PYTHON) bash .ci/check-install

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build --strict

BENCH ?= rewriters scaling overheads inference eight_schools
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
	$(OLDEST)/bin/python -m pip install --quiet --editable '.[test]' 'tensorflow==2.18.*' 'tf-keras==2.18.*'
	touch $@
