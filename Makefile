PYTHON ?= python3
# Extra arguments for installing torch, such as the --index-url of its CPU build.
TORCH_ARGS ?=
# Extra arguments for pytest.
PYTEST_ARGS ?=
BIN := .venv/bin

.PHONY: setup demo test test-real test-exhaustive lint

setup: .venv/.installed

# torch goes first and alone, so that a build that is already chosen is not replaced.
.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Refine needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt $(TORCH_ARGS) torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/refine demo

test: setup
	$(BIN)/pytest -n 2 -m 'not real and not gpu' $(PYTEST_ARGS)

test-real: setup
	$(BIN)/pytest -m 'real and not exhaustive' $(PYTEST_ARGS)

test-exhaustive: setup
	$(BIN)/pytest -m exhaustive $(PYTEST_ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
