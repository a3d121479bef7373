PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
# A file's tests share its servers and engines, so they stay on one worker. Files go in
# order, since by number of tests the longest would start last.
# The tests start hundreds of processes, which should not each compile the source again.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
PLUGINS := $(wildcard plugins/*)
MLX := plugins/ferrule-mlx

.PHONY: setup serve test test-quick test-extended lint

setup: .venv/installed

.venv/installed: pyproject.toml setup.py ci/constraints.txt $(wildcard backends/cpu/native/*) \
		$(PLUGINS:%=%/pyproject.toml)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint ci/constraints.txt --editable '.[dev]' \
		$(patsubst %,--editable %,$(filter-out $(MLX),$(PLUGINS)))
	@# MLX has no wheel for an older glibc or macOS, which no marker can say. Its tests then skip.
	-$(BIN)/pip install --quiet --no-compile --constraint ci/constraints.txt --editable $(MLX)
	@# pip would compile on one core. Like pip, pass over files that are for another Python.
	$(BIN)/python -m compileall -qq -j0 .venv/lib || true
	touch $@

serve: setup
	$(BIN)/ferrule serve $(MODEL) $(FLAGS)

test: setup
	$(PYTEST) -m 'not extended'

test-quick: setup
	$(PYTEST) -m 'not slow and not extended'

test-extended: setup
	$(PYTEST) -m extended

lint: setup
	ci/lint.sh
