PYTHON ?= python3
RUN := .venv/run
DEV := .venv/dev

.PHONY: run test benchmark gpu clean

run: $(RUN)/installed
	$(RUN)/bin/tilery run softmax
	$(RUN)/bin/tilery run specs/matmul.yaml

test: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports
	$(DEV)/bin/tilery check specs
	$(DEV)/bin/tilery fmt --check specs benchmarks
	$(DEV)/bin/pytest -q -n auto

benchmark: $(DEV)/installed
	$(DEV)/bin/pip install --quiet --editable ".[benchmark]"
	$(DEV)/bin/python -m benchmarks

gpu: $(DEV)/installed
	$(DEV)/bin/python -m benchmarks.gpu

clean:
	rm -rf .venv build *.egg-info

$(RUN)/installed: pyproject.toml
	$(PYTHON) -m venv $(RUN)
	$(RUN)/bin/pip install --quiet --editable .
	touch $@

$(DEV)/installed: pyproject.toml
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install --quiet --editable ".[dev]"
	touch $@
