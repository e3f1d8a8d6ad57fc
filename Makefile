PYTHON ?= python3
# pyenv hides a version that is not selected. If there is none at all, uv downloads one.
NEWEST_PYTHON ?= $(shell PYENV_VERSION=3.12 python3.12 -c 'import sys; print(sys.executable)' 2>/dev/null || echo 3.12)
VENV := .venv
NEWEST := .venv-newest
BIN := $(VENV)/bin

.PHONY: demo test test-newest lint docs bench

demo: $(VENV)/.ready
	$(BIN)/python -m pgkit demo

test: $(VENV)/.ready
	$(BIN)/python -m pytest

# The tests marked `newest`, on the newest supported Python, torch and megatron-core.
test-newest: $(NEWEST)/.ready
	$(NEWEST)/bin/python -m pytest -m newest

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.ready
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.ready
	$(BIN)/python -m benchmarks

$(VENV)/.ready: pyproject.toml requirements/dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements/dev.txt -e '.[hf,test]'
	touch $@

$(NEWEST)/.ready: pyproject.toml requirements/newest.txt | $(VENV)/.ready
	$(BIN)/uv venv --quiet --allow-existing --python $(NEWEST_PYTHON) $(NEWEST)
	$(BIN)/uv pip install --quiet --system-certs --python $(NEWEST) -r requirements/newest.txt -e '.[hf,test]'
	touch $@
