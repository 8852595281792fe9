PYTHON ?= python3
BIN := .venv/bin
INSTALL := install --quiet --disable-pip-version-check

# Without bytecode, each process that a test or a benchmark starts compiles symloop again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-on-lowest-versions test lint docs bench

demo: .venv/installed-for-demo
	@$(BIN)/symloop demo

demo-on-lowest-versions:
	$(PYTHON) -m venv .venv-lowest
	$(PYTHON) .ci/lowest_versions.py > .venv-lowest/requirements.txt
	.venv-lowest/bin/pip $(INSTALL) --requirement .venv-lowest/requirements.txt .
	.venv-lowest/bin/symloop demo

test: .venv/installed
	$(BIN)/pytest -n auto

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	PATH="$(BIN):$$PATH" $(BIN)/python docs/make_api.py

bench: .venv/installed .venv-peers/installed .venv-litellm/installed
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.bulk extractions loops speed
	$(BIN)/python -m benchmarks.meter --litellm .venv-litellm/bin/litellm

# LiteLLM's proxy pins versions that the other peers cannot share.
.venv-litellm/installed:
	$(PYTHON) -m venv .venv-litellm
	.venv-litellm/bin/pip $(INSTALL) 'litellm[proxy]==1.108.36'
	touch $@

.venv-peers/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip $(INSTALL) --requirement $<
	touch $@

.venv/installed-for-demo: pyproject.toml
	@echo "Installing symloop in .venv, which takes about a minute the first time."
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip $(INSTALL) --editable .
	@touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip $(INSTALL) --editable '.[dev]'
	touch $@ .venv/installed-for-demo
