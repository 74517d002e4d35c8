PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-cluster lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt $(wildcard rlx/algorithms/cpu/networks/c/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev,doom,tune]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/rlx train env=pacman algo=a2c n_envs=8 total_timesteps=100_000
	@echo "The plot is curve.png in that folder."

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet

test-cluster: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet -m cluster

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
