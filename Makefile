# Each target sets up what it needs in .venv. Only Python 3.11 or later is assumed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile

# Tests compare kgen with a few modules of these packages, and need few of their dependencies.
PEERS := boltz==2.2.1 openfold3==0.5.0 protenix==2.0.0 flashinfer-bench==0.1.2 torchao==0.18.0
PEERS += compressed-tensors==0.21.0 lm-eval==0.4.13
# peft would import these if it found them, and they need the transformers of their day.
PACKERS := autoawq==0.2.7.post3
PACKERS += 'auto-gptq==0.7.1; python_version == "3.11" and platform_machine == "x86_64"'

# The install compiles no bytecode, so Python must keep what it compiles, or each process that
# imports torch takes seconds longer.
unexport PYTHONDONTWRITEBYTECODE

# As in kgen's workers: no spinning threads, and an allocator that keeps its memory.
FAST := OMP_NUM_THREADS=1 MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=268435456
FAST += GLIBC_TUNABLES=glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=512

.PHONY: demo test lint

demo: $(VENV)/.kgen
	$(BIN)/kgen render
	$(BIN)/kgen verify fused_add_rmsnorm_h4096_bf16 transition_d128_h512_bf16

test: $(VENV)/.dev
	$(FAST) PYTHONPATH="$${PYTHONPATH:+$$PYTHONPATH:}$(abspath $(VENV))/peers" \
		$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(VENV)/.kgen: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.kgen
	$(PIP) --editable '.[dev]'
	$(PIP) --upgrade --no-deps --ignore-requires-python --target $(VENV)/peers $(PEERS)
	$(PIP) --upgrade --no-deps --target $(VENV)/peers/packers $(PACKERS)
	touch $@
