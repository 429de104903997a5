PYTHON ?= python3
# The newest Python that essentia has a build for.
PEER_PYTHON ?= python3.14
BIN := .venv/bin
# demucs declares sphn, which has no Python 3.15 wheel and is not needed for separation.
INSTALL_DEMUCS := $(BIN)/python -m pip install --no-deps demucs einops julius

.PHONY: demo test lint docs install speed gpu

demo: .venv/.runtime
	$(BIN)/sepmelody demo

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	npx --yes @biomejs/biome@2.6.13 check --error-on-warnings

docs: .venv/.dev
	$(BIN)/python -m sphinx --fail-on-warning --quiet --conf-dir docs . build/site

install: .venv/.dev

speed: .venv/.peers .venv/essentia/.installed
	$(BIN)/python -m benchmarks --peer-python .venv/essentia/bin/python $(SPEED_OPTIONS)

# Uses $(PYTHON), which must have a CUDA build of torch. Fails if there is no GPU.
gpu:
	$(PYTHON) -c "from sepmelody.runtime.device import resolve_device; resolve_device('cuda')"
	$(PYTHON) -m pytest tests/gpu
	$(PYTHON) -m benchmarks --device cuda --jobs separate melody index nmf --sizes song folder

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	$(INSTALL_DEMUCS)
	touch $@ .venv/.runtime

.venv/.peers: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[peers]"
	$(INSTALL_DEMUCS)
	touch $@ .venv/.runtime

.venv/essentia/.installed: | $(BIN)/python
	$(PEER_PYTHON) -m venv .venv/essentia
	.venv/essentia/bin/python -m pip install essentia
	touch $@
