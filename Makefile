PYTHON ?= python3
BIN := .venv/bin
# Nothing here may see the developer's own model key.
CLEAN := env $(addprefix -u ,$(filter ANTHROPIC_% CLAUDE%,$(.VARIABLES)))

.PHONY: demo test test-fast test-package test-kubernetes test-bubblewrap test-engines lint bench soak fuzz seccomp docs pictures install engine test-engine

demo: .venv/installed
	@$(CLEAN) scripts/demo

test: test-engine
	@$(CLEAN) $(BIN)/pytest -q -n 3 --dist worksteal

test-fast: .venv/installed
	@$(CLEAN) -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest -q -n auto --dist worksteal -m "not engine"

test-package: engine
	@$(CLEAN) scripts/check-package

test-kubernetes: engine
	@$(CLEAN) scripts/test-kubernetes

test-bubblewrap: .venv/installed
	@$(CLEAN) scripts/test-bubblewrap

test-engines: engine
	@$(CLEAN) scripts/test-engines

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: test-engine
	@$(CLEAN) $(BIN)/python -m benchmarks

soak: test-engine
	@$(CLEAN) $(BIN)/python scripts/soak.py

fuzz: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[fuzz]'
	@$(CLEAN) $(BIN)/python -m fuzz --seconds 60

seccomp: .venv/installed
	$(BIN)/python seccomp/build.py

docs: .venv/installed
	$(BIN)/python -m scripts.write_reference

pictures: engine
	@$(CLEAN) $(BIN)/python -m scripts.draw_pictures

install: .venv/installed

engine: .venv/installed
	@$(CLEAN) scripts/setup-engine

test-engine: .venv/installed
	@$(CLEAN) scripts/setup-engine --tests

.venv/installed: pyproject.toml constraints.txt
	@PYTHON=$(PYTHON) scripts/setup-venv
	@touch $@
