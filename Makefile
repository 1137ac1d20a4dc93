# Every target sets up .venv first. To use an environment of your own instead: make test PYTHON=python
PYTHON ?= .venv/bin/python
SETUP := $(if $(filter .venv/bin/python,$(PYTHON)),.venv/installed)
PYTEST := -m pytest -q -n 2 --dist loadfile
PACKAGE := requirements.txt pyproject.toml setup.py .python-version
BASE_PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)

.PHONY: install demo test lint test-stacks test-classic test-forks bench gpu-check

install: $(SETUP)

.venv/installed: $(PACKAGE)
	$(BASE_PYTHON) -m venv --clear .venv
	.venv/bin/python -m pip install -r requirements.txt
	touch $@

demo: install
	$(PYTHON) -m mmood demo

test: install
	$(PYTHON) $(PYTEST)

lint: install
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command; lint_imports_command()"

bench: install
	$(PYTHON) -m benchmarks $(AREAS)

gpu-check: install
	$(PYTHON) -c "import torch; torch.cuda.is_available() or exit('make gpu-check needs a GPU that torch can see.')"
	$(PYTHON) -m pytest -q -m gpu
	$(PYTHON) -m benchmarks $(AREAS)

# The two other supported stacks. The classic one, with torch 2.1 and compiled ops, needs micromamba.
test-stacks: test test-classic test-forks

test-classic test-forks: test-%: .venv-%/installed
	.venv-$*/bin/python $(PYTEST)

.venv-classic/installed: $(PACKAGE)
	micromamba create -y -q -p $(CURDIR)/.venv-classic -c conda-forge \
		python=3.10 'mmcv=2.1.0=cpu*' mmdet torchvision 'numpy<2' pip
	.venv-classic/bin/python -m pip install mmpretrain 'numpy<2' 'setuptools<81' -e '.[onnx,test]'
	touch $@

.venv-forks/installed: $(PACKAGE)
	$(BASE_PYTHON) -m venv --clear .venv-forks
	.venv-forks/bin/python -m pip install \
		onedl-mmengine onedl-mmcv onedl-mmdetection onedl-mmpretrain -e '.[onnx,test]'
	touch $@
