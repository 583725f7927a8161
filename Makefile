PYTHON ?= python3
VENV ?= .venv
SOURCE ?= --editable .
BIN = $(VENV)/bin

REQUIRED_PYTHON := $(shell cat .python-version)
VERSION_CHECK = import sys; print(sys.version_info >= tuple(map(int, "$(REQUIRED_PYTHON)".split("."))))
ifneq ($(shell $(PYTHON) -c '$(VERSION_CHECK)' 2>/dev/null),True)
$(error nnreshape requires Python $(REQUIRED_PYTHON) or later. Install it, or set PYTHON=python$(REQUIRED_PYTHON))
endif

.PHONY: mnist test sweep lint benchmark

mnist: $(VENV)/examples.installed
	$(BIN)/python examples/mnist.py $(ARGS)

test: $(VENV)/dev.installed
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

# The long comparisons with jit, of which the tests run a sample.
sweep: $(VENV)/dev.installed
	$(if $(ARGS),,NNRESHAPE_SWEEP=1 $(BIN)/pytest -n 2 --dist worksteal)
	$(BIN)/python tests/sweep.py $(ARGS)
	$(BIN)/python tests/sweep.py --masked $(ARGS)

# In the checkout `layers` lies beside the package, so mypy checks a copy in the wheel's layout.
lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -r nnreshape examples/*.py benchmarks/*.py build/typed && cp -r layers build/typed/nnreshape
	cd build/typed && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache .

# Timings swing twofold with whether glibc hands out fresh pages, so it is told to keep them.
benchmark: $(VENV)/dev.installed
	MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=4294967296 $(BIN)/python benchmarks/run.py $(ARGS)

# An editable install links each file, so a new one, which changes its directory, calls for another.
.PRECIOUS: $(VENV)/%.installed
$(VENV)/%.installed: pyproject.toml $(shell find nnreshape layers -type d -not -name __pycache__)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(SOURCE)"[$*]"
	touch $@
