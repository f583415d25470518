# Each target sets up what it needs, in $(VENV). To use an environment of your own, say `make test VENV=`.
PYTHON ?= python3
VENV ?= .venv

ifeq ($(VENV),)
RUN = $(PYTHON)
READY =
DEMO_READY =
else
RUN = $(VENV)/bin/python
READY = $(VENV)/.ready
# The demo needs none of the tools, but is content with an environment that has them.
DEMO_READY = $(or $(wildcard $(READY)),$(VENV)/.demo-ready)
endif

# Where .ci/run puts the programs that some tests need. Without them those tests are skipped.
export PATH := $(PATH):$(CURDIR)/.tools/bin

.PHONY: demo test lint kinds docs figures bench sweep chaos gpu-bundle gpu-check versions-check pretrained-check python-check compose-check

demo: $(DEMO_READY)
	$(RUN) examples/demo.py

# One process more than two cores, since many tests wait for leases and restarts.
# The stand-in for a GPU changes torch for a whole process, so its tests run apart.
test: $(READY)
	OMP_NUM_THREADS=1 $(RUN) -m pytest --numprocesses 3 --dist loadfile
	OMP_NUM_THREADS=1 $(RUN) -m pytest --numprocesses 2 --dist loadfile -m standin

lint: $(READY)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(RUN) -c 'from importlinter.cli import lint_imports_command as lint; lint()'

# Writes the SDK's methods, result classes and exports from the kinds' definitions.
kinds: $(READY)
	$(RUN) -m gradserve._kinds.generate

docs: $(READY)
	$(RUN) -m zensical build --clean --strict

# Draws the tutorials' figures again: all of them, or those of TUTORIALS.
figures: $(READY)
	$(RUN) -m tests.manual.figures $(TUTORIALS)

# The peers stay out of the environment: kronfluence installs packages named `tests` and `examples`, which would hide ours.
bench: $(READY)
	$(RUN) -m pip install --quiet --no-deps --upgrade --target .peers --requirement benchmarks/peers.txt
	$(RUN) -m benchmarks

# SWEEP is a list of operators and options: `make sweep SWEEP="sinc nn.LayerNorm --seed 1"`.
sweep: $(READY)
	OMP_NUM_THREADS=1 $(RUN) -m tests.sweep $(SWEEP)

chaos: $(READY)
	$(RUN) -m tests.chaos $(CHAOS)

# The bundle is made where there is a network. The check needs none, and uses the machine's own Python and torch.
GPU_PYTHON ?= 3.12
gpu-bundle:
	$(PYTHON) -m tests.devices.bundle $(GPU_PYTHON)

DEVICE ?= cuda
REPORT ?= gpu-report
gpu-check:
	$(PYTHON) -m tests.devices.check --device $(DEVICE) --out $(REPORT) $(STEPS)

# VERSIONS is a list of torch's versions and `floors`, or `--core` for the quick part.
versions-check: $(READY)
	$(RUN) -m tests.versions $(VERSIONS)

pretrained-check: $(READY)
	$(RUN) -m pytest -m pretrained -rs $(PRETRAINED)

# The second Python, with another torch, is OTHER_PYTHON. Without it, micromamba builds one from conda-forge.
OTHER_ENV ?= $(or $(VENV),.venv)/other-python
python-check: $(READY)
ifeq ($(OTHER_PYTHON),)
	@command -v micromamba >/dev/null || { echo "python-check needs micromamba, or OTHER_PYTHON=/path/to/python"; exit 1; }
	test -x $(OTHER_ENV)/bin/python || micromamba create --yes --quiet --prefix $(abspath $(OTHER_ENV)) --channel conda-forge python=3.13 pytorch-cpu pip
	$(OTHER_ENV)/bin/python -m pip install --quiet --editable ".[server]" hypothesis psutil pytest pytest-timeout
endif
	OTHER_PYTHON=$(or $(OTHER_PYTHON),$(abspath $(OTHER_ENV))/bin/python) $(RUN) -m pytest -m pythons

# Skipped where there is no Docker engine. COMPOSE_TESTS=compose_core is the part that .ci/run runs.
COMPOSE_TESTS ?= compose
compose-check: $(READY)
	$(RUN) -m pytest -m $(COMPOSE_TESTS) -rs tests/deploy/engine

$(VENV)/.ready: EXTRAS = dev
$(VENV)/.demo-ready: EXTRAS = server,demo
$(VENV)/.ready $(VENV)/.demo-ready: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "gradserve needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@
