# Every target does its own set-up. To test another PyTorch or Python, give it its own environment:
#   make test VENV=.venv-old TORCH=torch==2.4.1 PYTHON=python3.10
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
# Passed on to pytest or to the benchmark driver.
ARGS ?=

BIN := $(abspath $(VENV))/bin
# Named after the requirement, so that asking for another PyTorch installs it.
STAMP := $(VENV)/.installed-$(firstword $(shell echo '$(TORCH)' | cksum))
export PATH := $(BIN):$(PATH)

.PHONY: demo test lint bench

demo: $(STAMP)
	"$(BIN)/horovodrun" -np 2 python examples/digits.py

test: $(STAMP)
	"$(BIN)/python" -m pytest $(ARGS)

lint: $(STAMP)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

bench: $(STAMP)
	"$(BIN)/python" benchmarks/compare.py $(ARGS)

$(STAMP): pyproject.toml
	test -x "$(BIN)/pip" || $(PYTHON) -m venv "$(VENV)"
	rm -f "$(VENV)"/.installed-*
	"$(BIN)/python" -m pip install --disable-pip-version-check '$(TORCH)' --editable '.[dev]'
	touch "$@"
