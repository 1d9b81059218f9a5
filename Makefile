PYTHON ?= python3
CONFIG ?= configs/tiny.yaml
ARGS ?=

CUDA := $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo cuda)
comma := ,

.PHONY: train test lint benchmark pins

train: .venv/installed
	.venv/bin/python scripts/train.py $(CONFIG) $(ARGS)

test: .venv-dev/installed
	.venv-dev/bin/python -m pytest -n 2 $(ARGS)

lint: .venv-dev/installed
	.venv-dev/bin/ruff check
	.venv-dev/bin/ruff format --check
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports --no-cache

benchmark: .venv/installed
	.venv/bin/python -m experiments.benchmarks $(ARGS)

# Needs uv.
pins:
	uv pip compile pyproject.toml --extra dev --extra cuda --universal --python-version 3.11 \
		--no-annotate --no-header --quiet --output-file constraints.txt

# The tools live apart, because the GPU compiler among them makes JAX complain where there is no GPU.
.venv/installed: TARGET := .$(if $(CUDA),[cuda])
.venv-dev/installed: TARGET := .[dev$(if $(CUDA),$(comma)cuda)]
.venv/installed .venv-dev/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Needs Python 3.11 or later: set PYTHON=...")'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '$(TARGET)'
	@touch $@
