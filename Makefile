# A lane is one set of pinned versions, requirements/<lane>.txt: `make demo LANE=newest`.
LANE ?= default
PYTHON ?= python3
# pyenv hides a version that is not selected. If there is none at all, uv downloads one.
NEWEST_PYTHON ?= $(shell PYENV_VERSION=3.12 python3.12 -c 'import sys; print(sys.executable)' 2>/dev/null || echo 3.12)
# The megatron-core minors that no lane has. They run on verl's lane, in place of its own.
MINORS := 0.17.1 0.18.2 0.19.2 0.20.1

COMMA := ,
BIN := .venv/bin
UV_INSTALL := $(BIN)/uv pip install --quiet --system-certs
VENV := .venv$(if $(filter-out default,$(LANE)),-$(LANE))
# tests/on_lanes.py runs the slowest tests on one lane or on none. ALL=1 lifts that.
on_lane = $(if $(ALL),,--lane $(1))

# uv compiles nothing as it installs, so without a cache every process would compile torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-newest test-verl test-vllm test-minors test-installs test-gpu
.PHONY: test-all lint docs bench bench-gpu
.SECONDARY:

demo: $(VENV)/.ready
	$(VENV)/bin/python -m pgkit demo

test: $(VENV)/.ready
	$(VENV)/bin/python -m pytest $(call on_lane,default)

test-all:
	$(MAKE) ALL=1 test test-newest test-verl test-vllm test-minors

test-newest: .venv-newest/.ready
	.venv-newest/bin/python -m pytest $(call on_lane,newest) -m "newest or patches"

# Of those, the ones that depend on the version of torch or transformers.
test-verl: .venv-verl/.ready
	.venv-verl/bin/python -m pytest $(call on_lane,verl) -m "newest or patches" \
		-k "patches or collections or testing or recovery or hf or families or training_loop"
	.venv-verl/bin/python -m pytest tests/integrations/test_verl.py

# vLLM has no wheel for a CPU, so the test reads the classes that it needs from this one.
test-vllm: .venv-vllm/.fetched
	VLLM_WHEEL=$$(echo $(abspath $(<D))/*.whl) $(BIN)/python -m pytest tests/integrations/test_vllm.py

test-minors: $(MINORS:%=test-megatron-%)

test-megatron-%: .venv-megatron-%/.installed
	PYTHONPATH=$(abspath $(<D)) .venv-verl/bin/python -m pytest $(call on_lane,minors) \
		-m "patches$(if $(ALL), or newest)" -k "patches or hard_layouts or prediction"

# One GPU is enough, since ranks share it.
test-gpu: $(VENV)/.ready
	$(VENV)/bin/python -m pytest --rank-backend nccl

test-installs: .venv/.ready .venv-newest/.ready .venv-verl/.ready .venv-megatron-0.20.1/.installed
	.ci/installs
	$(MAKE) demo

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.ready
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.ready
	$(VENV)/bin/python -m benchmarks

bench-gpu: $(VENV)/.ready
	$(UV_INSTALL) --python $(VENV) -c requirements/$(LANE).txt liger-kernel
	$(VENV)/bin/python -m benchmarks.gpu

.venv/.ready: pyproject.toml requirements/default.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements/default.txt -e '.[hf,test]'
	touch $@

.venv-%/.ready: pyproject.toml requirements/%.txt | .venv/.ready
	$(BIN)/uv venv --quiet --allow-existing --python $(NEWEST_PYTHON) $(@D)
	$(UV_INSTALL) --python $(@D) -r requirements/$*.txt -e '.[hf,test$(if $(filter verl,$*),$(COMMA)verl)]'
	touch $@

.venv-megatron-%/.installed: | .venv-verl/.ready
	$(UV_INSTALL) --python .venv-verl --no-deps --target $(@D) megatron-core==$*
	touch $@

.venv-vllm/.fetched: | .venv/.ready
	$(BIN)/python -m pip download --quiet --no-deps --only-binary :all: --dest $(@D) \
		--python-version 3.12 --platform manylinux_2_28_x86_64 vllm==0.32.0
	touch $@
