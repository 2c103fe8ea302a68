PYTHON ?= python3
# Extra arguments for installing torch, such as the --index-url of its CPU build.
TORCH_ARGS ?=
# Extra arguments for pytest.
PYTEST_ARGS ?=
# Extra arguments for `make bench`, such as `all` or `--data FILE`.
BENCH_ARGS ?=
# For `make images`: docker, podman or buildah, further arguments for it, and the images' names.
BUILDER ?= docker
BUILD_ARGS ?=
REGISTRY ?=
TAG ?= $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
BIN := .venv/bin
IMAGE := $(if $(REGISTRY),$(REGISTRY)/)refine

.PHONY: setup demo bench test test-real test-exhaustive test-cluster lint images image-cpu \
	push-images gpu-pins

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

bench: setup
	$(BIN)/python -m eval.benchmarks.speed $(BENCH_ARGS)

test: setup
	$(BIN)/pytest -n 2 -m 'not real and not gpu and not cluster' $(PYTEST_ARGS)

test-real: setup
	$(BIN)/pytest -m 'real and not exhaustive' $(PYTEST_ARGS)

test-exhaustive: setup
	$(BIN)/pytest -m exhaustive $(PYTEST_ARGS)

test-cluster: setup
	$(BIN)/pytest -m cluster $(PYTEST_ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

images: image-cpu
	$(BUILDER) build $(BUILD_ARGS) -f images/gpu.Dockerfile --target trainer -t $(IMAGE)-trainer:$(TAG) .
	$(BUILDER) build $(BUILD_ARGS) -f images/gpu.Dockerfile --target server -t $(IMAGE)-server:$(TAG) .

image-cpu:
	$(BUILDER) build $(BUILD_ARGS) -f Dockerfile -t $(IMAGE):$(TAG) .

push-images:
	@test -n '$(REGISTRY)' || { echo 'Name a registry: make push-images REGISTRY=HOST/PATH' >&2; exit 2; }
	for image in $(IMAGE) $(IMAGE)-trainer $(IMAGE)-server; do $(BUILDER) push $$image:$(TAG) || exit; done

# For the base image's Python. It starts from the tested versions, and moves only what vLLM must.
gpu-pins: setup
	cp constraints.txt images/gpu-requirements.txt
	$(BIN)/uv pip compile --quiet pyproject.toml --extra deepspeed --extra serve --extra trackers --extra vllm \
		--python-version 3.12 --python-platform x86_64-manylinux_2_39 --no-annotate \
		--custom-compile-command 'make gpu-pins' --output-file images/gpu-requirements.txt
