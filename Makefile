PYTHON ?= python3
VENV = .venv
NATIVE_SOURCES := $(shell find csrc -name '*.[ch]') csrc/build.py

.PHONY: run install test tox forget-modules clean

# Tunes a small built-in workload, or whatever ARGS names.
run: ARGS ?= builtin-small
run: install
	$(VENV)/bin/pinfer-tune run --out tuned-builtin $(ARGS)

install: $(VENV)/.installed

# Lint, types, the C tests, the unit tests and one real run.
test: $(VENV)/bin/tox forget-modules
	$(VENV)/bin/tox run-parallel --parallel 2 --parallel-no-spinner

# The slower tiers: make tox ARGS="-e models"
tox: $(VENV)/bin/tox forget-modules
	$(VENV)/bin/tox run $(ARGS)

# setuptools keeps its last build, which spares compiling the C again. But it would also put
# modules that have since been deleted into the wheel.
forget-modules:
	@find build/lib.* -type f ! -name '*.so' -delete 2>/dev/null || true

clean:
	rm -rf $(VENV) .tox build dist *.egg-info pinfer_tune/system/*.so

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else \
	    "pinfer-tune needs Python 3.11 or later; name one with PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/bin/tox: | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet 'tox>=4.22,<5' 'tox-uv>=1.25,<2'

$(VENV)/.installed: pyproject.toml $(NATIVE_SOURCES) | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable '.[gate,serve]'
	touch $@
