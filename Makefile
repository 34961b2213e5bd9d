# Each target sets up what it needs under .venvs/, from nothing but Python 3.11+ and make.
# PYTHON=python3.13 picks the interpreter (after `make clean`); ARGS=... goes to the program that a target runs.

IS_RECENT := import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do \
	$$p -c '$(IS_RECENT)' 2>/dev/null && echo $$p && break; done)
DEV := .venvs/dev
BENCH := .venvs/bench
LOCK := requirements.lock
PIP := -m pip install --quiet --disable-pip-version-check
IN_DEV := PATH="$(CURDIR)/$(DEV)/bin:$$PATH"

.PHONY: test demo lint chaos bench lock clean
.PRECIOUS: .venvs/%/created

test: $(DEV)/everything
	@$(IN_DEV) python -m compileall -q helix_dbos  # Many tests start a process, and each would compile it.
	$(IN_DEV) python -m pytest --numprocesses=4 --dist=worksteal $(ARGS)

# The scripted model needs no provider's SDK, so those are installed only for a real one.
demo: $(DEV)/$(if $(HELIX_MODEL),everything,library)
	@$(IN_DEV) python examples/refund/demo.py $(ARGS)

lint: $(DEV)/everything
	$(IN_DEV) ruff check .
	$(IN_DEV) ruff format --check .
	$(IN_DEV) mypy --strict
	$(IN_DEV) lint-imports

chaos: $(DEV)/everything
	$(IN_DEV) python -m tests.chaos $(ARGS)

bench: $(BENCH)/peers
	@$(BENCH)/bin/python -m compileall -q helix_dbos  # As pip has done for the peers. Compiling takes memory.
	$(BENCH)/bin/python -m benchmarks $(ARGS)

# Keeps the versions that still fit; ARGS=--upgrade takes the newest.
lock: .venvs/lock/created
	.venvs/lock/bin/python $(PIP) uv
	.venvs/lock/bin/uv pip compile --quiet --universal --python-version 3.11 --no-annotate \
		--all-extras --group test --group lint --custom-compile-command "make lock" \
		pyproject.toml --output-file $(LOCK) $(ARGS)

clean:
	rm -rf .venvs

$(DEV)/library: $(DEV)/created pyproject.toml $(LOCK)
	@echo "Installing helix-dbos into $(DEV)"
	@$(DEV)/bin/python $(PIP) --constraint $(LOCK) --editable '.[dev]'
	@touch $@

$(DEV)/everything: $(DEV)/created pyproject.toml $(LOCK)
	@echo "Installing helix-dbos, its extras and its test tools into $(DEV)"
	@$(DEV)/bin/python $(PIP) --requirement $(LOCK) --editable .
	@touch $@ $(DEV)/library

$(BENCH)/peers: $(BENCH)/created pyproject.toml benchmarks/requirements.txt
	@echo "Installing helix-dbos and the libraries it is measured against into $(BENCH)"
	@$(BENCH)/bin/python $(PIP) --requirement benchmarks/requirements.txt --editable '.[dev]'
	@touch $@

.venvs/%/created:
	@$(or $(PYTHON),false) -c '$(IS_RECENT)' || { \
		echo "Python 3.11 or later is needed. Install it, or name it: make PYTHON=/path/to/python"; exit 1; }
	@$(PYTHON) -c 'import ensurepip, venv' 2>/dev/null || { \
		echo "$(PYTHON) cannot make virtual environments. On Debian or Ubuntu: sudo apt install python3-venv"; \
		exit 1; }
	@$(PYTHON) -m venv --clear $(@D)
	@touch $@
