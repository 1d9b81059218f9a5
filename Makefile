PYTHON ?= python3
CONFIG ?= configs/tiny.yaml
ARGS ?=

# cuda, cuda12 or nothing, by the driver and the cards. It is asked only when something is to be installed.
CUDA = $(shell $(PYTHON) -I moe/runtime/driver.py)

.PHONY: train test lint docs benchmark wheels qualify pins

train: .venv/installed
	.venv/bin/python scripts/train.py $(CONFIG) $(ARGS)

test: .venv-dev/installed
	.venv-dev/bin/python -m pytest -n 2 $(ARGS)

lint: .venv-dev/installed
	.venv-dev/bin/ruff check
	.venv-dev/bin/ruff format --check
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports --no-cache

# From scratch each time, since Sphinx would keep the pages of names that are gone.
docs: .venv-dev/installed
	.venv-dev/bin/python docs/write_config.py
	rm -rf build/html build/doctrees docs/reference
	.venv-dev/bin/sphinx-build -M html . build --conf-dir docs --quiet -W --keep-going
	@echo "To read it: $(PYTHON) -m http.server --bind 127.0.0.1 --directory build/html"

benchmark: .venv/installed
	.venv/bin/python -m experiments.benchmarks $(ARGS)

# For a node without a network. Where wheels/ exists, qualify installs nothing else, and runs on PYTHON's own JAX.
wheels:
	$(PYTHON) experiments/qualify/offline.py gather $(ARGS)

ifeq ($(wildcard wheels/),)
qualify: .venv-dev/installed
	.venv-dev/bin/python -m experiments.qualify $(ARGS)
else
qualify:
	$(PYTHON) experiments/qualify/offline.py qualify $(ARGS)
endif

# Needs uv. Pins that still fit are kept. That of ml-dtypes is held back: beside NumPy 2.4, 0.7 takes a second to import.
pins:
	uv pip compile pyproject.toml --extra dev --extra cuda --extra cuda12 --universal --python-version 3.11 \
		--no-annotate --no-header --quiet --output-file constraints.txt

# The tools live apart, because the GPU compiler among them makes JAX complain where there is no GPU.
.venv/installed: TARGET = .$(patsubst %,[%],$(CUDA))
.venv-dev/installed: TARGET = .[tools,$(or $(CUDA),plan)]
.venv/installed .venv-dev/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Needs Python 3.11 or later: set PYTHON=...")'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '$(TARGET)'
	@touch $@
