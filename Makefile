PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint descriptors

demo: .venv/installed
	$(BIN)/stratckpt reshard examples/qwen3_moe/output --devices 24 -o build/demo --force
	$(BIN)/stratckpt diff --values examples/qwen3_moe/output build/demo

test: .venv/installed-dev
	$(BIN)/pytest -n auto

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

descriptors: .venv/installed-dev
	$(BIN)/python -m grpc_tools.protoc --proto_path=proto \
		--descriptor_set_out=stratckpt/strategy/descriptors.binpb checkpoint.proto strategy.proto

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
