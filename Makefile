PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test test-cluster test-gpu lint bench bytecode

demo: .venv/.base
	$(BIN)/hpcrl run configs/cartpole_ppo.py

test: bytecode
	$(BIN)/pytest -n 2 --dist worksteal --ignore=tests/cluster -m "not slow"

# Needs root on Debian 12, and micromamba: it installs and starts a real Slurm and a real Kubernetes.
# Slurm's tests take longest, so the other worker runs the slow local ones after those of Kubernetes.
test-cluster: bytecode
	$(BIN)/pytest -n 2 --dist loadgroup -m "(slow or slurm or kubernetes) and not (slurm and kubernetes)"
	$(BIN)/pytest tests/cluster -m "slurm and kubernetes"

# Fails without a GPU.
test-gpu: bytecode .venv/.mujoco
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no GPU here.')"
	$(BIN)/pytest -n 4 --dist worksteal -m gpu --ignore=tests/cluster
	$(BIN)/python benchmarks/gpu.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.mujoco $(foreach peer,sb3 sbx rsl-rl rejax $(if $(ALL),sample-factory),.venv-$(peer)/.installed)
	$(BIN)/python benchmarks/speed.py $(if $(ALL),--all)

# Tests start hundreds of processes. With PYTHONDONTWRITEBYTECODE set, each would compile hpcrl again.
bytecode: $(READY)
	$(BIN)/python -m compileall -q hpcrl k8s_adapter

.venv/.base: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

$(READY): .venv/.base
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev,mpich,atari,gym,games,teams,doom,football,minari,k8s,tune,plot,video,wandb,mlflow]"
	touch $@

.venv/.mujoco: $(READY)
	$(BIN)/pip install --quiet -c constraints.txt -e ".[mujoco]"
	touch $@

.venv-%/.installed: benchmarks/peers/%.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet -r $<
	touch $@
