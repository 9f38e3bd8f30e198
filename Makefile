# `make PYTHON=...` selects another interpreter.
PYTHON ?= python$(shell cat .python-version)
# powerboxes has no wheel for a later Python, and would need a Rust compiler.
PEERS_PYTHON ?= python3.13
# The Python of a CUDA image, which has JAX and PyTorch.
GPU_PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo install test lint docs figures peers benchmark gpu-check

demo: install
	$(BIN)/ossd demo

install: .venv/installed

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/python docs/generate_api.py

figures: install
	$(BIN)/python docs/generate_figures.py

peers: .venv-peers/installed

benchmark: install peers
	$(BIN)/python -m experiments.benchmark

# JAX would otherwise reserve the GPU memory that PyTorch needs.
gpu-check: export XLA_PYTHON_CLIENT_PREALLOCATE = false
gpu-check: .venv-gpu/installed
	.venv-gpu/bin/python -m pytest --quiet tests/geometry/test_iou.py tests/geometry/test_nms.py \
		tests/inference/test_device_decoding.py
	.venv-gpu/bin/python -m experiments.benchmark.gpu_check

$(BIN)/pip:
	"$(PYTHON)" -m venv .venv

.venv-peers/bin/pip:
	PYENV_VERSION=3.13 "$(PEERS_PYTHON)" -m venv .venv-peers

.venv/installed: requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --requirement requirements.txt
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv-peers/installed: experiments/benchmark/peers.txt | .venv-peers/bin/pip
	.venv-peers/bin/pip install --quiet --requirement $<
	touch $@

# The image's packages are visible in this environment, and its JAX and PyTorch keep their versions.
.venv-gpu/installed: experiments/benchmark/gpu_check.txt
	"$(GPU_PYTHON)" -c 'import jax, torch'
	"$(GPU_PYTHON)" -m venv --without-pip .venv-gpu
	"$(GPU_PYTHON)" -c 'import sys; print(*filter(None, sys.path), sep="\n")' \
		> "$$(.venv-gpu/bin/python -c 'import site; print(site.getsitepackages()[0])')/image.pth"
	.venv-gpu/bin/python -m pip list --format=freeze | grep -iE '^(jax|jaxlib|torch|torchvision)==' > .venv-gpu/constraints.txt
	.venv-gpu/bin/python -m pip install --quiet --no-compile --constraint .venv-gpu/constraints.txt --requirement $<
	touch $@
