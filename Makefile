# Every target does its own set-up. To test another PyTorch or Python, give it its own environment:
#   make test VENV=.venv-old TORCH=torch==2.4.1 PYTHON=python3.10
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
# Passed on to pytest or to the benchmark driver. For `make test`, it replaces the choice of tests.
ARGS ?=
# For test-gpu: a Python that already has Roundel's dependencies, pytest, pytest-timeout and hypothesis.
# It runs Roundel from src/, so nothing is installed and no network is needed:
#   make test-gpu GPU_PYTHON=python3
GPU_PYTHON ?=
# For test-simgpu: one run for each number. With 3 each rank has its own GPU, and with 1 all ranks share it.
SIMULATED_GPUS ?= 3 1
# For test-versions.
SHORT_SUITE = -m "not slow" tests/test_torch_private.py tests/backend/test_backend_training.py \
    $(addprefix tests/pytorch/test_,cold_start.py collectives.py optimizer.py stored_data.py) \
    $(addprefix tests/elastic/test_,elastic_faults.py elastic_state.py) tests/watch/test_watched_checks.py \
    tests/core/bootstrap/test_fork_server.py

BIN := $(abspath $(VENV))/bin
# Named after the requirement, so that asking for another PyTorch installs it.
STAMP := $(VENV)/.installed-$(firstword $(shell echo '$(TORCH)' | cksum))
INSTALL := "$(BIN)/python" -m pip install --disable-pip-version-check --constraint constraints.txt
ifeq ($(GPU_PYTHON),)
export PATH := $(BIN):$(PATH)
endif
# Or every rank would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-rest test-simgpu test-gpu test-extras test-versions install-extras lint docs bench

demo: $(STAMP)
	"$(BIN)/horovodrun" -np 2 python examples/digits.py

test: $(STAMP)
	"$(BIN)/python" -m pytest $(or $(ARGS),--part quick)

test-rest: $(STAMP)
	"$(BIN)/python" -m pytest --part rest $(ARGS)

test-simgpu: $(STAMP)
	for count in $(SIMULATED_GPUS); do \
	    "$(BIN)/python" tests/simgpu/run.py --gpus $$count python -m pytest -m gpu $(ARGS) || exit; \
	done

# The driver is checked first, so that a machine without a GPU fails before anything is installed.
test-gpu: RUN = PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" "$(or $(GPU_PYTHON),$(BIN)/python)"
test-gpu:
	@nvidia-smi -L 2>/dev/null | grep GPU || { echo "test-gpu needs an NVIDIA GPU, and nvidia-smi finds none." >&2; exit 1; }
	$(if $(GPU_PYTHON),,$(MAKE) "$(STAMP)")
	@$(RUN) -c 'import sys, torch; torch.cuda.is_available() or sys.exit(f"PyTorch {torch.__version__} cannot use the GPU.")'
	$(RUN) -m pytest -m gpu $(ARGS)
	$(RUN) -m horovod.runner -np 2 --no-watch "$(or $(GPU_PYTHON),$(BIN)/python)" benchmarks/gpu_launch.py
	$(RUN) benchmarks/gpu_overhead.py
	$(RUN) -m horovod.runner -np 2 --no-watch "$(or $(GPU_PYTHON),$(BIN)/python)" benchmarks/gpu_overhead.py --backend nccl
	$(RUN) -m horovod.runner -np 2 --no-watch "$(or $(GPU_PYTHON),$(BIN)/python)" benchmarks/gpu_overhead.py --backend gloo

install-extras: $(STAMP)-extras

test-extras: install-extras
	"$(BIN)/python" -m pytest tests/extras $(ARGS)

# A short suite on the oldest Python and PyTorch that Roundel promises, and on Python 3.14. It needs micromamba, since
# conda-forge has small CPU builds of PyTorch for both.
test-versions: test-on-oldest test-on-newest
	.venv-newest/bin/actionlint .github/workflows/*.yml

test-on-oldest: PACKAGES = python=3.10 pytorch-cpu=2.4
test-on-newest: PACKAGES = python=3.14 pytorch-cpu=2.10 actionlint
test-on-%:
	test -d .venv-$* || micromamba create --quiet --yes --prefix ./.venv-$* --channel conda-forge $(PACKAGES) numpy pip
	.venv-$*/bin/python -m pip install --quiet --editable . hypothesis pytest pytest-timeout
	PATH="$(CURDIR)/.venv-$*/bin:$$PATH" python -m pytest $(or $(ARGS),$(SHORT_SUITE))

docs: $(STAMP)
	rm -rf build/manual && mkdir -p build/manual/tests/simgpu
	cp -r *.md docs examples build/manual
	cp tests/simgpu/README.md build/manual/tests/simgpu
	"$(BIN)/mkdocs" build

lint: $(STAMP)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache

bench: $(STAMP)
	"$(BIN)/python" benchmarks/compare.py $(ARGS)

$(STAMP): pyproject.toml constraints.txt
	test -x "$(BIN)/pip" || $(PYTHON) -m venv "$(VENV)"
	rm -f "$(VENV)"/.installed-*
	$(INSTALL) '$(TORCH)' --editable '.[dev]'
	touch "$@"

# Compiling every file would take minutes, and few are imported. tf-keras would bring a second build of TensorFlow.
$(STAMP)-extras: $(STAMP)
	$(INSTALL) --no-compile '$(TORCH)' --editable '.[dev,keras,lightning,ignite,huggingface,ray,spark,dev-extras]'
	$(INSTALL) --no-compile --no-deps tf-keras
	$(INSTALL) --no-compile --upgrade --target "$(VENV)/oldest-transformers" 'transformers[kernels]==5.3.0'
	touch "$@"
