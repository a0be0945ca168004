PYTHON ?= $(shell command -v python$(shell cat .python-version) || echo python3)
BIN := .venv/bin

.PHONY: demo test lint pin

demo: .venv/bin/lpaa
	$(BIN)/lpaa demo

# Idle OpenMP threads would spin on the core that the other process needs. uv compiles no
# bytecode, so Python must keep its own.
test: .venv/installed
	OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pin: .venv/installed
	$(BIN)/uv pip compile --quiet --universal --upgrade --extra dev \
		--no-header --no-annotate pyproject.toml --output-file constraints.txt

# torchattack, the peer in tests and benchmarks, runs on Python 3.14 but does not say so.
.venv/installed: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(BIN)/python -m pip install --constraint constraints.txt uv
	$(BIN)/uv pip install --system-certs --python $(BIN)/python \
		--constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m pip install --no-deps --ignore-requires-python torchattack==1.7.2
	touch $@

.venv/bin/lpaa: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(BIN)/python -m pip install --constraint constraints.txt --editable .

.venv/pyvenv.cfg: .python-version
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "Install Python 3.14.")'
	$(PYTHON) -m venv --clear .venv
