PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml setup.py constraints.txt $(shell find rlx -name '*.[ch]')
RUNNABLE := .venv/.runnable
INSTALLED := .venv/.installed
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal --quiet

.PHONY: install demo test test-long test-cluster test-gpu lint

install: $(INSTALLED)

# rlx alone, without its extras or the tools for development.
$(RUNNABLE): $(SOURCES)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

$(INSTALLED): $(SOURCES)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev,doom,envpool,export,minari,mlflow,tune,wandb]"
	@# Tests start hundreds of processes, and Python may have been told to keep no bytecode itself.
	$(BIN)/python -m compileall -q rlx tests
	touch $@ $(RUNNABLE)

demo: $(RUNNABLE)
	$(BIN)/rlx train env=pacman algo=a2c n_envs=8 total_timesteps=100_000
	@echo "The plot is curve.png in that folder."

test: $(INSTALLED)
	$(PYTEST) -m "not long and not slow and not cluster"

test-long: $(INSTALLED)
	$(PYTEST) -m "long and not slow and not cluster"

test-cluster: $(INSTALLED)
	$(PYTEST) -m cluster

# On a real GPU. The timings are printed whatever the tests say.
test-gpu: $(INSTALLED)
	$(BIN)/rlx doctor | grep -E 'torch|GPU'
	$(BIN)/python -c 'import torch; exit(not torch.cuda.is_available())'
	RLX_TEST_GPU=1 $(BIN)/pytest --numprocesses 4 --quiet -m "" tests/gpu; status=$$?; \
	$(BIN)/python benchmarks/train_speed.py --device cuda --rounds 3 \
		a2c-pacman ppo-pacman dqn-pacman sac-hopper && exit $$status

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
