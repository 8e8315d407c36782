PYTHON ?= python3
VENV = .venv

.PHONY: run install test tox clean

# Tunes the built-in workload, or whatever ARGS names.
run: install
	$(VENV)/bin/pinfer-tune run --out tuned-builtin $(ARGS)

install: $(VENV)/.installed

test: $(VENV)/bin/tox
	$(VENV)/bin/tox run

# Other environments: make tox ARGS="-e models"
tox: $(VENV)/bin/tox
	$(VENV)/bin/tox run $(ARGS)

clean:
	rm -rf $(VENV) .tox build dist *.egg-info pinfer_tune/system/*.so

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else \
	    "pinfer-tune needs Python 3.11 or later; name one with PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/bin/tox: | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet 'tox>=4.22,<5'

$(VENV)/.installed: pyproject.toml $(wildcard csrc/*.* csrc/simd/*) | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable '.[gate,serve]'
	touch $@
