PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.NOTPARALLEL:
.PHONY: demo test test-slow lint docs wheel-check bench gpu-check

demo: .venv/.installed
	$(BIN)/padless demo

# Tiny models gain nothing from threads, so the cores go to whole tests instead.
test: .venv/.installed-dev
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not slow and not gpu"

# Two at most, for the memory that real models take.
test-slow: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 2 --dist worksteal -m slow

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

wheel-check:
	.ci/wheel build/venv

bench: bench-race bench-planning bench-optimizers bench-grouping bench-translation bench-prepare bench-scale bench-engine bench-headlines

bench-%: .venv/.installed-dev
	$(BIN)/python -m benchmarks.$* $(BENCH_FLAGS)

# A GPU machine may have no network, so its own Python serves if that has what is needed.
gpu-check:
	@python=$(PYTHON); \
	$$python -c "import accelerate, braceexpand, google.protobuf, langcodes, loky, peft, psutil, pyarrow, pydantic, pytest, sentencepiece, transformers, webencodings" 2>/dev/null \
		|| { $(MAKE) .venv/.installed-dev || exit; python=$(BIN)/python; }; \
	export PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH}; \
	$$python -m benchmarks.gpu_check $(if $(PART),--parts $(PART)) $(BENCH_FLAGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev,peers]"
	touch $@ .venv/.installed
