# Each target sets up .venv by itself. They need only Python, make and a C compiler.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= auto
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check install --quiet
NATIVE := nativenn/backends/native
CYTHON := $(wildcard $(NATIVE)/*.pxd $(NATIVE)/*/*.pxd $(NATIVE)/*/*.pyx)
SOURCES := setup.py pyproject.toml $(CYTHON) $(wildcard $(NATIVE)/*/*.[ch])

.PHONY: demo test lint bench build clean

demo: build
	$(BIN)/nativenn train --cross-check reference

# NumPy's idle BLAS threads spin, and would take a third of the checker's time. The tests start
# hundreds of processes, which need cached bytecode.
# `make test SLOW=1` also runs the heaviest tests, such as those that download models.
test: build $(VENV)/.test
	OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest \
		--numprocesses $(JOBS) --maxprocesses 8 --dist worksteal $(if $(SLOW),,-m "not slow") $(ARGS)

lint: build $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH=$(BIN):$$PATH cython-lint $(CYTHON)
	$(BIN)/mypy

# Their dependencies would bring telemetry, OpenCV and CUDA, which nothing here needs.
bench: build $(VENV)/.bench
	$(PIP) --no-deps openvino rapidocr-onnxruntime silero-vad
	$(BIN)/python -m benchmarks $(ARGS)

build: $(VENV)/.built

clean:
	rm -rf build dist *.egg-info $(NATIVE)/*/*.so $(VENV)/.built

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: $(SOURCES) | $(BIN)/python
	@echo "Building nativenn, which takes one to two minutes on two cores"
	$(PIP) --editable .
	@touch $@

$(VENV)/.lint: .ci/lint.txt | $(VENV)/.built
	$(PIP) --requirement $<
	@touch $@

# An extra's packages are installed without building nativenn again.
$(VENV)/.%: pyproject.toml | $(VENV)/.built
	$(BIN)/python scripts/extra_requirements.py $* > $@.txt
	$(PIP) --requirement $@.txt
	@touch $@
