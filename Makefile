VENV ?= .venv
BIN := $(VENV)/bin
NEXT_PYTHON := 3.15
NEXT_VENV := $(VENV)-$(NEXT_PYTHON)
export UV := $(or $(shell command -v uv),$(CURDIR)/.uv/bin/uv)
INSTALL := $(UV) pip install --quiet --constraint constraints.txt
PYTEST := pytest --numprocesses auto --maxprocesses 4 --dist loadfile
# A command that wraps the demo, tests and benchmarks, such as one that removes network access.
SANDBOX ?=
SOURCE ?= .demo/shards

.PHONY: demo test test-$(NEXT_PYTHON) lint bench setup constraints

demo: $(VENV)/.demo $(filter .demo/shards,$(SOURCE))
	rm -rf .demo/dataset
	$(SANDBOX) $(BIN)/zephon-prep build $(SOURCE) --out .demo/dataset --engine ray
	$(SANDBOX) $(BIN)/zephon-prep inspect .demo/dataset

test: lint
	$(BIN)/python -m tests.support.download_models
	$(SANDBOX) $(BIN)/python -m $(PYTEST) $(ARGS)

# Ray has no build for this Python, so the reader and the local engine are tested without it.
test-$(NEXT_PYTHON): $(NEXT_VENV)/.test
	$(NEXT_VENV)/bin/python -m tests.support.download_models
	$(SANDBOX) $(NEXT_VENV)/bin/python -m $(PYTEST) -m 'not ray' \
		$(or $(ARGS),tests/reader tests/compat tests/formats tests/operations)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m tests.benchmarks --prepare
	$(SANDBOX) $(BIN)/python -m tests.benchmarks $(ARGS)

setup: $(VENV)/.dev

constraints: | $(UV)
	$(UV) pip compile --quiet --upgrade --no-annotate --custom-compile-command 'make constraints' \
		--all-extras --group dev --output-file constraints.txt pyproject.toml

.demo/shards: | $(VENV)/.demo
	$(BIN)/python jobs/make_sample_shards.py $@

# Some distributions ship python3 with pip but without venv, and others the reverse.
$(CURDIR)/.uv/bin/uv:
	python3 -m pip install --quiet --target .uv uv || { python3 -m venv .uv && .uv/bin/pip install --quiet uv; }

$(VENV)/.created: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed $(VENV)
	touch $@

$(VENV)/.demo: $(VENV)/.created pyproject.toml constraints.txt
	$(INSTALL) --python $(VENV) --editable '.[ray]'
	touch $@

$(VENV)/.dev: $(VENV)/.created pyproject.toml constraints.txt
	$(INSTALL) --python $(VENV) --editable '.[all]' --group dev
	touch $@ $(VENV)/.demo

$(NEXT_VENV)/.test: pyproject.toml constraints.txt | $(UV)
	$(UV) venv --quiet --clear --python $(NEXT_PYTHON) $(NEXT_VENV)
	$(INSTALL) --python $(NEXT_VENV) --editable '.[s3,gcs,hf,tokens,sql,pandas,litdata]' --group test
	touch $@
