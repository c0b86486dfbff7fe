# Needs only make and Python 3.11 or later. Everything else is installed into .venv on first use.

PYTHON ?= python3
# For the targets that need a GPU: a Python that has CuPy already. They install nothing.
GPU_PYTHON ?= $(PYTHON)
PORT ?= 8001
METRICS_PORT ?= 8002

BIN := .venv/bin
INSTALLED := .venv/.installed
LOWEST := .venv-lowest
# Tests start many servers, and where Python may not write bytecode each would compile the source again.
PYTEST := $(BIN)/python -m compileall -q server client && $(BIN)/python -m pytest

.PHONY: help setup run test test-slow test-lowest test-gpu bench-gpu test-models test-deploy lint operators proto lock bench soak soak-batching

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

$(BIN)/uv: | $(INSTALLED)
	$(BIN)/python -m pip install --quiet uv

run: $(INSTALLED)  ## Serve the example digit classifier
	@printf '\nIn another terminal, ask it to read a handwritten seven:\n\n  %s\n\n' \
		"cd '$(CURDIR)' && $(BIN)/inferloom infer digits examples/digits/seven.json --server localhost:$(PORT)"
	@exec $(BIN)/inferloom serve examples/digits/digits.onnx --port $(PORT) --metrics-port $(METRICS_PORT)

test: $(INSTALLED)  ## Run the tests, which download nothing
	$(PYTEST) --numprocesses auto --dist loadfile

test-slow: $(INSTALLED)  ## Run the longer ones: other instruction sets, and the CUDA kernels on an interpreter of PTX
	$(PYTEST) --numprocesses auto -m slow

# The test tools keep their pins where they can. The examples want a newer tokenizers than the server does, and the
# tritonclient that takes the lowest grpcio needs pkg_resources.
$(LOWEST)/.installed: $(INSTALLED) | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip compile --quiet pyproject.toml --resolution lowest-direct \
		--python $(LOWEST) --no-annotate --output-file $(LOWEST)/lowest.txt
	grep ^tokenizers== $(LOWEST)/lowest.txt > $(LOWEST)/overrides.txt
	echo 'setuptools<81' >> $(LOWEST)/overrides.txt
	cp requirements-dev.txt $(LOWEST)/all.txt
	$(BIN)/uv pip compile --quiet $(LOWEST)/lowest.txt --group dev --overrides $(LOWEST)/overrides.txt \
		--python $(LOWEST) --output-file $(LOWEST)/all.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) --no-deps --compile-bytecode --requirements $(LOWEST)/all.txt --editable .
	touch $@

# Two tests are left out: one's oracle is tokenizers 1, and the other's model comes from a tritonclient that knows BF16.
test-lowest: $(LOWEST)/.installed  ## Run the tests on the lowest versions that the dependencies allow
	$(subst $(BIN),$(LOWEST)/bin,$(PYTEST)) --numprocesses auto --dist loadfile \
		--deselect tests/text/test_files.py::test_texts_are_cut_and_joined_as_the_library_does_it \
		--deselect 'tests/protocol/test_rest.py::test_data_may_be_flat_or_nested[BF16'

test-gpu:  ## Test the CUDA back end on a real GPU, with no network
	PYTHONPATH=server:client:$$PYTHONPATH $(GPU_PYTHON) -m tests.cuda.on_gpu

bench-gpu:  ## Compare with PyTorch on a real GPU, and with ONNX Runtime on its host's cores, with no network
	PYTHONPATH=server:client:$$PYTHONPATH $(GPU_PYTHON) -m benchmarks.gpu
	PYTHONPATH=server:client:$$PYTHONPATH $(GPU_PYTHON) -m benchmarks.cores

test-models: $(INSTALLED)  ## Run the tests that download real networks and install the package afresh
	$(PYTEST) -m models

test-deploy: $(INSTALLED)  ## Check the image, deploy/, aarch64 and other people's clients, installing the programs that it takes
	$(PYTEST) -m deploy -rfEs tests/deploy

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

lock: $(BIN)/uv  ## Rewrite requirements-dev.txt from pyproject.toml
	$(BIN)/uv pip compile --quiet pyproject.toml --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --output-file requirements-dev.txt

bench: $(INSTALLED)  ## Measure speed and memory beside ONNX Runtime, OpenVINO, Triton and other servers
	$(BIN)/python -m benchmarks $(if $(BASELINE),--baseline $(BASELINE)) $(if $(ROUNDS),--rounds $(ROUNDS))

soak: $(INSTALLED)  ## Overload a server for ten minutes, with faults and reloads (DURATION=60 for less)
	$(BIN)/python -m tests.soak $(if $(DURATION),--seconds $(DURATION))

soak-batching: $(INSTALLED)  ## Check that 32 clients are batched, and that their answers keep every bit
	$(BIN)/python -m tests.soak.batching $(if $(DURATION),--seconds $(DURATION))
