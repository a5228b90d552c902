PYTHON ?= python3
BIN := .venv/bin
PROTOC = $(BIN)/python -m grpc_tools.protoc -Ipsfluid/proto=proto --python_out=$(1) --pyi_out=$(1) proto/*.proto

.PHONY: gpu-checks gpu-bundle train test lint proto install

train: install ## Train a click model on a generated log
	$(BIN)/psfluid train

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(call PROTOC,"$$fresh") && \
		diff -x __init__.py -x __pycache__ "$$fresh/psfluid/proto" psfluid/proto || \
		{ echo "The generated protobuf code is stale: run make proto"; exit 1; }

gpu-checks: ## Test and time psfluid on a GPU, with no need to install it
	PYTHONPATH=.:tests:build/gpu-bundle $(PYTHON) tests/devices/gpu_checks.py
	PYTHONPATH=.:tests:build/gpu-bundle $(PYTHON) benchmarks/gpu.py

gpu-bundle: ## Fetch the small packages that gpu-checks needs, for a machine without a network
	$(PYTHON) -m pip install --quiet --upgrade --no-deps --only-binary :all: --python-version 3.12 \
		--target build/gpu-bundle 'protobuf>=7.35.1' psutil threadpoolctl 'grpcio-health-checking<1.67'

proto: install
	$(call PROTOC,.)

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
