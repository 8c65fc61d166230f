# Every target sets up what it needs in .venv.
PYTHON_NAME := python$(shell cat .python-version)
PYTHON ?= $(PYTHON_NAME)
BIN := .venv/bin

# The extra that matches the driver, by the rule of `gpuclust doctor`: none below CUDA 12, and at most cuda13.
GPU_EXTRA := $(shell nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA (UMD )?Version: *([0-9]+)\.[0-9].*/\2/p' \
	| awk 'NR == 1 && $$1 >= 12 { print "cuda" ($$1 > 13 ? 13 : $$1) }')
# The emulator replaces a missing GPU, but its compiler exists only for Linux.
CUDA := $(or $(GPU_EXTRA),$(if $(filter Linux,$(shell uname)),emulator))
RUN := .venv/with-$(or $(GPU_EXTRA),cpu)
# Work stealing keeps the workers in different directories, so they seldom compile the same kernel at once.
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-cpu test-cuda test-thorough lint bench bench-legacy gpu-report

demo: $(RUN)
	$(BIN)/gpuclust demo

test: test-cpu $(if $(CUDA),test-cuda)

test-cpu: .venv/with-dev
	$(PYTEST) -m "not cuda and not thorough" --ignore tests/support/cuda_emulator/test_emulator.py

test-cuda: .venv/with-dev .venv/with-$(or $(CUDA),emulator)
	$(PYTEST) -m "cuda and not thorough"

# The slow sweeps. Most of their time goes to compiling every metric and type on every path.
test-thorough: .venv/with-dev .venv/with-$(or $(CUDA),emulator)
	$(PYTEST) -m thorough

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# These two variables, where set, restrict the baselines' OpenBLAS to older kernels.
BENCH_ENV := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE
# These baselines have no working build for Python 3.15. They run with gpuclust in an older interpreter.
# superkmeans has no wheel for 3.14 either.
LEGACY_BASELINES := intelex superkmeans
LEGACY_PYTHON ?= $(shell for name in python3.13 python3.12; do \
	$$name -c "" 2>/dev/null && echo $$name && break; done)

bench: $(RUN) .venv/with-bench $(if $(GPU_EXTRA),.venv/with-bench-gpu)
	$(BENCH_ENV) $(BIN)/python -m pytest -q bench $(ARGS)
	@$(if $(LEGACY_PYTHON),$(MAKE) --no-print-directory bench-legacy,\
		echo "Not benchmarked: $(LEGACY_BASELINES). They need Python 3.12 or 3.13; set LEGACY_PYTHON to one.")

# pytest's exit status 5 means that ARGS selected no case of these baselines.
bench-legacy: .venv/legacy/with-bench
	$(BENCH_ENV) .venv/legacy/bin/python -m pytest -q bench $(LEGACY_BASELINES:%=--peer %) $(ARGS) || [ $$? = 5 ]

gpu-report: $(RUN) .venv/with-dev .venv/with-bench $(if $(GPU_EXTRA),.venv/with-bench-gpu)
	$(BIN)/python bench/gpu_report.py $(ARGS)

# --clear replaces an environment of another Python version.
$(BIN)/$(PYTHON_NAME):
	$(PYTHON) -m venv --clear .venv

.venv/with-%: pyproject.toml | $(BIN)/$(PYTHON_NAME)
	$(BIN)/python -m pip install -q -e ".$(if $(filter cpu,$*),,[$*])"
	touch $@

.venv/legacy/with-bench: pyproject.toml | $(BIN)/$(PYTHON_NAME)
	$(LEGACY_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install -q --ignore-requires-python --only-binary superkmeans -e ".[bench]"
	touch $@
