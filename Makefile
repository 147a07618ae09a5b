PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: help demo test lint bench clean

help:
	@echo "make demo    convert a real model and read it back"
	@echo "make test    run the tests"
	@echo "make lint    run ruff and mypy"
	@echo "make bench   measure against the peers (ARGS='whole --rounds 3' runs a part)"
	@echo "make clean   remove the environment and all that was built"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the package and one dependency group of pyproject.toml.
$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable . --group $*
	touch $@

demo: $(VENV)/demo.installed
	$(BIN)/python tools/demo.py

test: $(VENV)/test.installed
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 $(ARGS)

lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/bench.installed
	$(BIN)/python -m tools.benchmark $(ARGS)

clean:
	rm -rf $(VENV) build src/*.egg-info
