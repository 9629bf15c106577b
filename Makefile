PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test lint soak pictures

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# 20,000 seeded cases for each operation of the algebra, checked by brute force.
soak: $(READY)
	SOAK_CASES=20000 $(BIN)/python -m pytest -qs -k soak tests/algebra/test_promises.py tests/algebra/test_symbolic.py

# The tour's own examples draw its pictures.
pictures: $(READY)
	cd docs/pictures && sed 's/^```.*//' ../tour.md | ../../$(BIN)/python -m doctest /dev/stdin

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@
