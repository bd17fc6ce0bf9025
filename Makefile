PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test test-jax test-simulators test-cluster test-gpu gpu-wheels node-venv lint docs bench time-to-score bytecode

demo: .venv/.base
	$(BIN)/hpcrl run configs/cartpole_ppo.py

test: bytecode
	$(BIN)/pytest -n 2 --dist worksteal --ignore=tests/cluster -m "not slow"

# Needs micromamba and Mesa's EGL. mjlab's pins conflict with constraints.txt, so it has a Python of its own.
test-simulators: .venv-mjlab/.installed
	.venv-mjlab/bin/pytest tests/simulators/test_mjlab.py
	.venv-mjlab/bin/pytest tests/simulators/test_mani_skill.py

# gymnax's pins conflict with constraints.txt, so the JAX simulators have a Python of their own.
test-jax: .venv-jax/.installed
	.venv-jax/bin/pytest -n 2 --dist loadfile tests/jax_envs

# Needs root on Debian 12, and micromamba: it installs and starts a real Slurm and a real Kubernetes.
# Slurm's tests take longest, so the other worker runs the slow local ones after those of Kubernetes.
test-cluster: bytecode .venv-mjlab/.installed .venv-apptainer/bin/apptainer
	$(BIN)/pytest -n 2 --dist loadgroup -m "(slow or slurm or kubernetes) and not (slurm and kubernetes)"
	$(BIN)/pytest tests/cluster -m "slurm and kubernetes"

# With wheels in gpu-wheels/, test-gpu needs no network, and uses the torch of $(PYTHON).
WHEELS := $(wildcard gpu-wheels/*.whl)
GPU_PYTHON := $(if $(WHEELS),PYTHONPATH= .venv-node/bin,$(BIN))/python
# Other test files import packages that the wheels leave out.
GPU_TESTS = $(shell grep -rlE 'needs_gpu|mark\.gpu' tests --include='test_*.py' --exclude-dir=cluster)

# Fails without a GPU. A node's own pytest plugins are not loaded.
test-gpu: $(if $(WHEELS),node-venv,bytecode .venv/.mujoco)
	$(GPU_PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no GPU here.')"
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(GPU_PYTHON) -m pytest -p xdist -p timeout -n 4 --dist worksteal -m gpu $(GPU_TESTS)
	$(GPU_PYTHON) benchmarks/gpu.py

# As in `make gpu-wheels NODE_PYTHON=3.12 NODE_ARCH=aarch64`. The defaults are those of this machine.
gpu-wheels:
	$(PYTHON) tests/offline_node.py gather $@ $(NODE_PYTHON:%=--python-version=%) $(NODE_ARCH:%=--architecture=%)

# Made anew each time, as the node's Python may be another than last time.
node-venv:
	$(PYTHON) tests/offline_node.py install gpu-wheels
	$(GPU_PYTHON) -m compileall -q hpcrl

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual into site/. A broken link or anchor fails it.
docs: .venv/.docs
	$(BIN)/mkdocs build --strict

bench: .venv/.mujoco $(foreach peer,sb3 sbx rsl-rl rejax jax $(if $(ALL),sample-factory),.venv-$(peer)/.installed)
	$(BIN)/python benchmarks/speed.py $(if $(ALL),--all)

time-to-score: .venv/.mujoco $(foreach peer,sb3 sbx rsl-rl rejax,.venv-$(peer)/.installed)
	$(BIN)/python benchmarks/time_to_score.py

# Tests start hundreds of processes. With PYTHONDONTWRITEBYTECODE set, each would compile hpcrl again.
bytecode: $(READY)
	$(BIN)/python -m compileall -q hpcrl k8s_adapter

.venv/.base: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

$(READY): .venv/.base
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev,docs,mpich,atari,gym,games,teams,doom,football,minari,onnx,k8s,tune,plot,video,wandb,mlflow]"
	touch $@

.venv/.docs: .venv/.base
	$(BIN)/pip install --quiet -c constraints.txt -e ".[docs]"
	touch $@

.venv/.mujoco: $(READY)
	$(BIN)/pip install --quiet -c constraints.txt -e ".[mujoco]"
	touch $@

.venv-mjlab/.installed: tests/simulators/requirements.txt pyproject.toml
	test -x .venv-mjlab/bin/pip || $(PYTHON) -m venv .venv-mjlab
	.venv-mjlab/bin/pip install --quiet -r $< -e .
	test -d .venv-mjlab/vulkan || micromamba create -q -y -p $(CURDIR)/.venv-mjlab/vulkan \
		--override-channels -c conda-forge mesa-lavapipe=26
	touch $@

.venv-apptainer/bin/apptainer:
	micromamba create -q -y -p $(CURDIR)/.venv-apptainer --override-channels -c conda-forge apptainer=1.4

.venv-jax/.installed: tests/jax_envs/requirements.txt pyproject.toml
	test -x .venv-jax/bin/pip || $(PYTHON) -m venv .venv-jax
	.venv-jax/bin/pip install --quiet --no-compile -r $< -e ".[gymnax,playground,pgx,jaxmarl]"
	touch $@

.venv-%/.installed: benchmarks/peers/%.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet -r $<
	touch $@
