PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo bench test test-install test-gpu lint stubs

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[transformers,cuda,dev]'
	touch $@

demo: $(VENV)/.installed
	$(BIN)/tierd demo

bench: $(VENV)/.installed
	$(BIN)/tierd bench

test: $(VENV)/.installed
	$(BIN)/pytest --quiet --numprocesses 2

# Builds the wheel and uses it outside the checkout. Needs grpcurl on PATH.
test-install: $(VENV)/.installed
	$(BIN)/pytest --quiet --timeout 900 tests/install/test_*.py

# Installs nothing, so that it runs with no network. PYTHON needs a CUDA build of torch,
# transformers, cuda-bindings, pytest, pytest-timeout and tierd's dependencies.
test-gpu:
	PYTHONPATH=$(CURDIR):$(CURDIR)/clients:$$PYTHONPATH $(PYTHON) -m pytest --quiet tests/gpu/test_*.py

lint: $(VENV)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

stubs: $(VENV)/.installed
	$(BIN)/python -m grpc_tools.protoc -Iproto --python_out=. --pyi_out=. proto/tierd/v1/*.proto
