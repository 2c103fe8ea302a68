PYTHON ?= python3
# Extra arguments for installing torch, such as the --index-url of its CPU build.
TORCH_ARGS ?=
# Extra arguments for pytest.
PYTEST_ARGS ?=
# Extra arguments for `make bench`, such as `all` or `--data FILE`.
BENCH_ARGS ?=
# Extra arguments for `make gpu-check`, such as the names of its parts.
GPU_CHECK_ARGS ?=
# For `make images`: docker, podman or buildah, further arguments for it, and the images' names.
BUILDER ?= docker
BUILD_ARGS ?=
REGISTRY ?=
TAG ?= $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
BIN := .venv/bin
IMAGE := $(if $(REGISTRY),$(REGISTRY)/)refine
# `test-vllm` and `gpu-check` install nothing if an environment is active, or if there is no .venv
# and $(PYTHON) has torch: vLLM lives in an environment of its own, and a GPU may have no network.
FIND_TORCH := import importlib.util as u; print("yes" if u.find_spec("torch") else "")
IS_READY := $(or $(VIRTUAL_ENV),$(if $(wildcard .venv),,$(shell $(PYTHON) -c '$(FIND_TORCH)')))
READY_PYTHON := $(if $(IS_READY),$(PYTHON),$(BIN)/python)

.PHONY: setup demo bench gpu-check test test-real test-vllm test-exhaustive test-cluster lint \
	images image-cpu push-images gpu-pins

setup: .venv/.installed
	@command -v bwrap >/dev/null || echo 'The `python` tool and the `code` scorer need Linux and bubblewrap: sudo apt-get install bubblewrap (see docs/sandbox.md)' >&2

# torch goes first and alone, so that a build that is already chosen is not replaced.
.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Refine needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt $(TORCH_ARGS) torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --constraint constraints.txt reasoning-gym || \
		echo 'reasoning-gym is left out. It needs a C compiler and the headers of Python.' >&2
	touch $@

demo: setup
	$(BIN)/refine demo

bench: setup
	$(BIN)/python -m eval.benchmarks.speed $(BENCH_ARGS)

gpu-check: $(if $(IS_READY),,setup)
	$(READY_PYTHON) -m eval.gpu_check $(GPU_CHECK_ARGS)

test: setup
	$(BIN)/pytest -n 2 -m 'not real and not gpu and not cluster and not vllm' $(PYTEST_ARGS)

test-real: setup
	$(BIN)/pytest -n 2 --dist loadfile -m 'real and not exhaustive' $(PYTEST_ARGS)

test-vllm: $(if $(IS_READY),,setup)
	$(READY_PYTHON) -m pytest tests/vllm -m 'not exhaustive' $(PYTEST_ARGS)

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
	$(BIN)/uv pip compile --quiet pyproject.toml --extra deepspeed --extra gym --extra qlora --extra serve --extra trackers --extra vllm \
		--python-version 3.12 --python-platform x86_64-manylinux_2_39 --no-annotate \
		--custom-compile-command 'make gpu-pins' --output-file images/gpu-requirements.txt
