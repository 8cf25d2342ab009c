PYTHON ?= python3
VENV ?= .venv
# Installed only if $(PYTHON) has no torch of its own.
TORCH ?= torch==2.13.0
NATTEN ?= natten==0.21.7
RUN := $(VENV)/bin/python
FIND_TORCH := import importlib.util as u, pathlib; print(pathlib.Path(u.find_spec("torch").origin).parents[1])

.PHONY: demo test test-gpu conformance lint bench

demo: $(VENV)/.torch
	$(RUN) -m examples.demo

test: $(VENV)/.tools
	$(RUN) -m pytest -n 2 --dist worksteal $(ARGS)

# The gate for every change to a kernel. It needs an NVIDIA GPU and compute-sanitizer, and no network if pytest is there.
test-gpu: $(VENV)/.torch
	$(RUN) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make test-gpu needs a torch that sees a GPU")'
	$(RUN) -c 'import xdist' 2>/dev/null || $(RUN) -m pip install --quiet --editable ".[test]"
	TORCHINDUCTOR_COMPILE_THREADS=1 $(RUN) -m pytest -n logical --maxprocesses 16 --dist worksteal tests/gpu $(ARGS)

conformance: $(VENV)/.tools
	EXHAUSTIVE=1 $(RUN) -m pytest -rs tests/kernels/test_conformance.py tests/kernels/test_dropout.py \
	    tests/functional/test_attention.py $(ARGS)

lint: $(VENV)/.tools
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

bench: $(VENV)/.torch
	$(RUN) -m benchmarks.attention $(ARGS)

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	if found=$$($(PYTHON) -c '$(FIND_TORCH)' 2>/dev/null); then \
	    echo "$$found" > "$$($(RUN) -c 'import site; print(site.getsitepackages()[0])')/installed-torch.pth"; \
	else \
	    $(RUN) -m pip install --quiet "$(TORCH)" numpy; \
	fi
	touch $@

# A torch without Triton gets the oldest one that we support, for the interpreter and ahead-of-time tests.
# NATTEN, the oracle for neighbourhoods, must see torch while it builds.
$(VENV)/.tools: $(VENV)/.torch pyproject.toml
	$(RUN) -c 'import triton' 2>/dev/null || $(RUN) -m pip install --quiet "triton==3.6.0; sys_platform == 'linux'"
	$(RUN) -m pip install --quiet --editable ".[test]"
	$(RUN) -m pip install --quiet setuptools wheel
	$(RUN) -c 'import natten' 2>/dev/null || $(RUN) -m pip install --quiet --no-build-isolation --no-deps $(NATTEN)
	touch $@
