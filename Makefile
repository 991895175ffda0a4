# Every target makes the environment that it needs. Variables:
#   PYTHON  the interpreter, 3.11 or newer        VENV  where the environment goes
#   JAX     a requirement, such as jax==0.10.2    DATA  real systems for `make demo`
#   ARGS    passed on to pytest or to a benchmark
PYTHON ?= python3
VENV ?= .venv
JAX ?= jax

# Paddle and deepmd-kit pin libraries of their own, so each lives apart.
PADDLE_VENV ?= .venv-paddle
DEEPMD_KIT_VENV ?= .venv-deepmd-kit
DEEPMD_KIT = deepmd-kit==3.2.0 tensorflow-cpu==2.21.0 numpy==2.4.6 h5py==3.14.0 protobuf==7.37.1 ase
TORCH_VENV ?= .venv-deepmd-torch
DEEPMD_TORCH = deepmd-kit==3.2.0 torch==2.11.0 mpich==5.0.2 e3nn==0.6.0 vesin==0.7.0 vesin-torch==0.7.0 ase

# The CUDA plug-in can trail JAX by a release, so the pair is pinned, with the compiler's two parts.
H100_VENV ?= .venv-h100
H100 = "jax[cuda13-local]==0.12.1" "nvidia-cuda-nvcc==13.0.*" "nvidia-nvvm==13.0.*"
RELEASES_VENV ?= .venv-releases

# LAMMPS embeds its own Python and loads its own HDF5, which h5py must be built for.
LAMMPS_VENV ?= .venv-lammps
LAMMPS = python=3.12 "lammps=2025.07.22=cpu_py312*openmpi*" h5py pip

# The application's size goal: a feature past it has to be paid for by deleting.
DEEPMD_LINES = 12900

# Compiling every module would double an installation's time. Those imported are compiled and kept.
INSTALL = -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
RUN = $(VENV)/bin/python
PYTEST = $(RUN) -m pytest -n auto --maxprocesses 8 --dist worksteal --ignore tests/lammps
PEER = $(abspath $(DEEPMD_KIT_VENV))/bin/python
TORCH_PEER = $(abspath $(TORCH_VENV))/bin/python
PEERS = $(DEEPMD_KIT_VENV)/.has-deepmd-kit $(TORCH_VENV)/.has-deepmd-torch

.PHONY: demo demo-lammps test test-end-to-end lint docs test-package test-paddle test-deepmd-kit \
	test-device test-h100 test-lammps test-dpgen test-jax-releases test-jax-md bench bench-activations \
	bench-sequences bench-pinn bench-equations bench-normalisations bench-device bench-published bench-host bench-deepmd bench-dpa1 bench-committee bench-lammps clean

demo: $(VENV)/.has-deepmd
	$(RUN) examples/force_matching.py
	$(RUN) examples/deepmd_demo.py $(if $(value DATA),--data "$$DATA")

demo-lammps: $(LAMMPS_VENV)/.has-lammps
	$(LAMMPS_VENV)/bin/python examples/active_learning.py $(ARGS)

test: $(VENV)/.has-deepmd $(VENV)/.has-test
	$(PYTEST) -m "not slow" $(ARGS)

test-end-to-end: $(VENV)/.has-deepmd $(VENV)/.has-test
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/.has-deepmd $(VENV)/.has-lint
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports --no-cache
	@lines=$$(find jaxops/deepmd -name '*.py' -exec cat {} + | wc -l); \
		echo "jaxops/deepmd has $$lines lines, of at most $(DEEPMD_LINES)"; test $$lines -le $(DEEPMD_LINES)

docs: $(VENV)/.has-docs
	$(RUN) -m mkdocs build

test-package: $(VENV)/.has-package
	tools/check_package.sh $(RUN)

test-paddle: $(PADDLE_VENV)/.has-paddle
	JAXOPS_REQUIRE_PADDLE=1 $(PADDLE_VENV)/bin/python -m pytest tests/paddle $(ARGS)

test-deepmd-kit: $(VENV)/.has-deepmd $(VENV)/.has-test $(PEERS)
	JAXOPS_DEEPMD_KIT="$(PEER)" JAXOPS_DEEPMD_TORCH="$(TORCH_PEER)" \
		$(RUN) -m pytest tests/deepmd/peer $(ARGS)

test-lammps: $(LAMMPS_VENV)/.has-lammps
	JAXOPS_REQUIRE_LAMMPS=1 $(LAMMPS_VENV)/bin/python -m pytest tests/lammps $(ARGS)

test-dpgen: $(LAMMPS_VENV)/.has-dpgen
	JAXOPS_DPGEN=1 $(LAMMPS_VENV)/bin/python -m pytest tests/lammps/test_dpgen_itself.py $(ARGS)

# These two install nothing, for machines without a network.
test-device:
	$(PYTHON) -m benchmarks.device $(ARGS)

bench-device:
	$(PYTHON) -m benchmarks.whole_jobs $(ARGS)

# JAX-MD does not import on the newest JAX, so give this an environment with JAX=jax==0.10.2.
test-jax-md: $(VENV)/.has-deepmd $(VENV)/.has-test $(VENV)/.has-md
	JAXOPS_REQUIRE_JAX_MD=1 $(RUN) -m pytest tests/test_jax_md.py $(ARGS)

test-h100: export JAX_PLATFORMS = cpu
test-h100: export XLA_FLAGS = --xla_gpu_cuda_data_dir=$(abspath $(H100_VENV))/cuda
test-h100: $(H100_VENV)/.has-cuda
	$(H100_VENV)/bin/python -m pytest -q tests/define/test_pallas.py -k lower
	$(H100_VENV)/bin/python -m benchmarks.h100 $(ARGS)

test-jax-releases: $(RELEASES_VENV)/.has-tests
	tools/try_jax_releases.sh $(RELEASES_VENV)/bin/python $(ARGS)

bench: $(VENV)/.has-test
	$(RUN) -m benchmarks.operators $(ARGS)

bench-activations: $(PADDLE_VENV)/.has-paddle
	$(PADDLE_VENV)/bin/python -m benchmarks.activations $(ARGS)

bench-pinn: $(VENV)/.has-test
	$(RUN) -m benchmarks.pinn $(ARGS)

bench-equations: $(VENV)/.has-deepmd $(VENV)/.has-test
	$(RUN) -m benchmarks.equations $(ARGS)

bench-normalisations: $(VENV)/.has-deepmd $(VENV)/.has-test
	$(RUN) -m benchmarks.normalisations $(ARGS)

bench-sequences: $(VENV)/.has-test
	$(RUN) -m benchmarks.sequences $(ARGS)

bench-deepmd: $(VENV)/.has-deepmd $(DEEPMD_KIT_VENV)/.has-deepmd-kit
	$(RUN) -m benchmarks.deepmd --peer "$(PEER)" $(ARGS)

bench-dpa1: $(VENV)/.has-deepmd $(PEERS)
	$(RUN) -m benchmarks.dpa1 --peer "tf=$(PEER)" --peer "pt=$(TORCH_PEER)" $(ARGS)

bench-published: $(VENV)/.has-deepmd $(VENV)/.has-phonons $(DEEPMD_KIT_VENV)/.has-deepmd-kit
	$(RUN) -m benchmarks.published --peer "$(PEER)" $(ARGS)

bench-host: $(VENV)/.has-deepmd
	$(RUN) -m benchmarks.host $(ARGS)

bench-committee: $(VENV)/.has-deepmd
	$(RUN) -m benchmarks.committee $(ARGS)

bench-lammps: $(LAMMPS_VENV)/.has-lammps $(DEEPMD_KIT_VENV)/.has-pair-style
	$(LAMMPS_VENV)/bin/python -m benchmarks.lammps --peer "$(PEER)" $(ARGS)

clean:
	rm -rf .venv .venv-* build dist site

.PRECIOUS: %/pyvenv.cfg
%/pyvenv.cfg:
	$(PYTHON) -m venv $*

$(VENV)/.has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(RUN) $(INSTALL) "$(JAX)" --editable ".[$*]"
	touch $@

$(PADDLE_VENV)/.has-paddle: pyproject.toml | $(PADDLE_VENV)/pyvenv.cfg
	$(PADDLE_VENV)/bin/python $(INSTALL) "$(JAX)" paddlepaddle==3.3.1 --editable ".[test]"
	touch $@

$(H100_VENV)/.has-cuda: pyproject.toml | $(H100_VENV)/pyvenv.cfg
	$(H100_VENV)/bin/python $(INSTALL) $(H100) pytest hypothesis --editable ".[deepmd]"
	cd $(H100_VENV) && ln -sfn lib/python3*/site-packages/nvidia/cu13 cuda
	touch $@

$(RELEASES_VENV)/.has-tests: pyproject.toml | $(RELEASES_VENV)/pyvenv.cfg
	$(RELEASES_VENV)/bin/python $(INSTALL) pytest pytest-xdist hypothesis mpmath \
		--editable ".[deepmd]"
	touch $@

$(DEEPMD_KIT_VENV)/.has-deepmd-kit: | $(DEEPMD_KIT_VENV)/pyvenv.cfg
	$(PEER) $(INSTALL) $(DEEPMD_KIT)
	touch $@

$(TORCH_VENV)/.has-deepmd-torch: | $(TORCH_VENV)/pyvenv.cfg
	$(TORCH_PEER) $(INSTALL) $(DEEPMD_TORCH)
	touch $@

$(DEEPMD_KIT_VENV)/.has-pair-style: $(DEEPMD_KIT_VENV)/.has-deepmd-kit
	$(PEER) $(INSTALL) $(DEEPMD_KIT) "deepmd-kit[lmp]"
	touch $@

$(LAMMPS_VENV)/bin/lmp:
	micromamba create --quiet --yes --prefix "$(abspath $(LAMMPS_VENV))" --channel conda-forge $(LAMMPS)

$(LAMMPS_VENV)/.has-lammps: pyproject.toml | $(LAMMPS_VENV)/bin/lmp
	$(LAMMPS_VENV)/bin/python $(INSTALL) "$(JAX)" pytest hypothesis nbclient ipykernel \
		--editable ".[deepmd]"
	touch $@

$(LAMMPS_VENV)/.has-dpgen: $(LAMMPS_VENV)/.has-lammps
	$(LAMMPS_VENV)/bin/python $(INSTALL) "dpgen==0.14.*"
	touch $@
