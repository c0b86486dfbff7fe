# Needs only make and Python 3.11 or later. Everything else is installed into .venv on first use.

PYTHON ?= python3
# For the targets that need a GPU: a Python that has CuPy already. They install nothing.
GPU_PYTHON ?= $(PYTHON)
PORT ?= 8001
METRICS_PORT ?= 8002

BIN := .venv/bin
INSTALLED := .venv/.installed
# Tests start many servers, and where Python may not write bytecode each would compile the source again.
PYTEST := $(BIN)/python -m compileall -q server client && $(BIN)/python -m pytest

.PHONY: help setup run test test-slow test-gpu bench-gpu test-models test-deploy lint operators proto lock bench soak soak-batching

help:  ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/make \1|\2/p' Makefile | awk -F'|' '{printf "%-18s%s\n", $$1, $$2}'

setup: $(INSTALLED)  ## Install the project and its pinned tools into .venv

$(INSTALLED): pyproject.toml requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
		"inferloom needs Python 3.11 or later; name one, as in: make PYTHON=python3.12 $(MAKECMDGOALS)")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

run: $(INSTALLED)  ## Serve the example digit classifier
	@printf '\nIn another terminal, ask it to read a handwritten seven:\n\n  %s\n\n' \
		"cd '$(CURDIR)' && $(BIN)/inferloom infer digits examples/digits/seven.json --server localhost:$(PORT)"
	@exec $(BIN)/inferloom serve examples/digits/digits.onnx --port $(PORT) --metrics-port $(METRICS_PORT)

test: $(INSTALLED)  ## Run the tests, which download nothing
	$(PYTEST) --numprocesses auto --dist loadfile

test-slow: $(INSTALLED)  ## Run the longer ones: other instruction sets, and the CUDA kernels on an interpreter of PTX
	$(PYTEST) --numprocesses auto -m slow

test-gpu:  ## Test the CUDA back end on a real GPU, with no network
	PYTHONPATH=server:client:$$PYTHONPATH $(GPU_PYTHON) -m tests.cuda.on_gpu

bench-gpu:  ## Compare with PyTorch on a real GPU, and with ONNX Runtime on its host's cores, with no network
	PYTHONPATH=server:client:$$PYTHONPATH $(GPU_PYTHON) -m benchmarks.gpu
	PYTHONPATH=server:client:$$PYTHONPATH $(GPU_PYTHON) -m benchmarks.cores

test-models: $(INSTALLED)  ## Run the tests that download real networks and install the package afresh
	$(PYTEST) -m models

test-deploy: $(INSTALLED)  ## Check deploy/ and other people's clients, installing the outside programs that it takes
	$(PYTEST) -m deploy tests/deploy

lint: $(INSTALLED)  ## Check style, types, import order, the wire contract, its stubs and the page of operators
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code
	$(BIN)/python proto/generate.py --check
	$(BIN)/python -m tests.runtime.operator_page --check

operators: $(INSTALLED)  ## Rewrite docs/operators.md
	$(BIN)/python -m tests.runtime.operator_page

proto: $(INSTALLED)  ## Rewrite the Python stubs from proto/
	$(BIN)/python proto/generate.py

lock: $(INSTALLED)  ## Rewrite requirements-dev.txt from pyproject.toml
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile --quiet pyproject.toml --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --output-file requirements-dev.txt

bench: $(INSTALLED)  ## Measure speed and memory beside ONNX Runtime, OpenVINO, Triton and other servers
	$(BIN)/python -m benchmarks

soak: $(INSTALLED)  ## Overload a server for ten minutes, with faults and reloads (DURATION=60 for less)
	$(BIN)/python -m tests.soak $(if $(DURATION),--seconds $(DURATION))

soak-batching: $(INSTALLED)  ## Check that 32 clients are batched, and that their answers keep every bit
	$(BIN)/python -m tests.soak.batching $(if $(DURATION),--seconds $(DURATION))
