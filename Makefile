# Every target does its own set-up. To test another PyTorch or Python, give it its own environment:
#   make test VENV=.venv-old TORCH=torch==2.4.1 PYTHON=python3.10
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
# Passed on to pytest or to the benchmark driver. ARGS="-m ''" adds the slow tests.
ARGS ?=

BIN := $(abspath $(VENV))/bin
# Named after the requirement, so that asking for another PyTorch installs it.
STAMP := $(VENV)/.installed-$(firstword $(shell echo '$(TORCH)' | cksum))
INSTALL := "$(BIN)/python" -m pip install --disable-pip-version-check
export PATH := $(BIN):$(PATH)
# Or every rank would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-extras install-extras lint bench

demo: $(STAMP)
	"$(BIN)/horovodrun" -np 2 python examples/digits.py

test: $(STAMP)
	"$(BIN)/python" -m pytest $(ARGS)

install-extras: $(STAMP)-extras

test-extras: install-extras
	"$(BIN)/python" -m pytest tests/extras $(ARGS)

lint: $(STAMP)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

bench: $(STAMP)
	"$(BIN)/python" benchmarks/compare.py $(ARGS)

$(STAMP): pyproject.toml
	test -x "$(BIN)/pip" || $(PYTHON) -m venv "$(VENV)"
	rm -f "$(VENV)"/.installed-*
	$(INSTALL) '$(TORCH)' --editable '.[dev]'
	touch "$@"

# Compiling every file would take minutes, and few are imported. tf-keras would bring a second build of TensorFlow.
$(STAMP)-extras: $(STAMP)
	$(INSTALL) --no-compile '$(TORCH)' --editable '.[dev,keras,lightning,ignite,ray,spark,dev-extras]'
	$(INSTALL) --no-compile --no-deps tf-keras
	touch "$@"
