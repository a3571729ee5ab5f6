PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint versions

demo: .venv/.demo
	$(BIN)/gradsan run --keep-going examples/residual.py; test $$? -eq 66

test: lint
	$(BIN)/pytest -q -n 2 --dist loadgroup

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

versions: .venv/.dev
	$(BIN)/python scripts/versions.py $(ARGS)

# torch comes first, so that no other package picks another build of it.
.venv/.demo: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q $(TORCH) numpy
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.dev: .venv/.demo
	$(BIN)/python -m pip install -q $(TORCH) -e '.[dev]'
	touch $@
