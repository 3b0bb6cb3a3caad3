PYTHON ?= python3
RUN := .venv/run
DEV := .venv/dev
OLDEST := .venv/oldest

.PHONY: run test test-oldest test-arm test-windows fuzz planted operators pretrained benchmark gpu gpu-sweep clean

run: $(RUN)/installed
	$(RUN)/bin/tilery run examples/gravity.yaml
	$(RUN)/bin/tilery run specs/matmul.yaml

test: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports
	$(DEV)/bin/tilery check specs examples --strict
	$(DEV)/bin/tilery fmt --check specs benchmarks examples
	$(DEV)/bin/pytest -q -n auto

# The lowest declared version of each dependency, under the tests that use it and need no PyTorch.
test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/pytest -q tests/dsl/bindings/test_bindgen.py tests/dsl/checking tests/dsl/cli tests/dsl/export \
		tests/dsl/specfile tests/dsl/tuning tests/dsl/test_formatting.py tests/dsl/test_highlighting.py \
		tests/dsl/runtime/test_dlpack.py tests/dsl/runtime/test_op.py tests/compiler/llvm/test_convert.py \
		tests/compiler/test_cache.py tests/compiler/gpu/test_driver.py::test_other_machines

# The wheel under QEMU and Wine. TESTS picks other tests. QEMU is slow, so it gets those that the
# processor decides.
test-arm: TESTS ?= @tests/portable_arm.txt
test-windows: TESTS ?= @tests/portable.txt
test-arm test-windows: test-%:
	$(PYTHON) tools/emulate.py $* -m pytest -q $(TESTS)

fuzz: $(DEV)/installed
	$(DEV)/bin/python tests/fuzz.py declared run cpu --count 10000
	$(DEV)/bin/python tests/fuzz.py declared run sim --first 10000 --count 1000
	$(DEV)/bin/python tests/fuzz_proofs.py 5000
	$(DEV)/bin/python tests/fuzz.py declared run gradient --count 5000
	$(DEV)/bin/python tests/fuzz.py declared run gradient-cpu --first 5000 --count 1000

planted: $(DEV)/installed
	$(DEV)/bin/python tests/planted_bugs.py

operators: $(DEV)/installed
	$(DEV)/bin/pip install --quiet expecttest
	$(DEV)/bin/python tests/operator_sweep.py

pretrained: $(DEV)/installed
	$(DEV)/bin/python tests/pretrained_models.py

benchmark: $(DEV)/installed
	$(DEV)/bin/pip install --quiet --editable ".[benchmark]"
	$(DEV)/bin/python -m benchmarks
	$(DEV)/bin/python -m benchmarks declared
	$(DEV)/bin/python -m benchmarks gradients
	$(DEV)/bin/python -m benchmarks models

# Each part is a process of its own, so one that ruins its device or runs out of time costs no other.
FIELDS := learning imaging simulation stats sparse held_out
PARTS ?= tests kernels library launches $(FIELDS:%=declared,%) $(FIELDS:%=gradients,%) hopper
gpu: $(DEV)/installed
	@failed=; for part in $(PARTS); do \
		$(DEV)/bin/python -m benchmarks.gpu $$(echo $$part | tr , ' ') || failed="$$failed $$part"; \
	done; test -z "$$failed" || { echo "failed:$$failed"; exit 1; }

gpu-sweep: $(DEV)/installed
	$(DEV)/bin/python tests/gpu_sweep.py

clean:
	rm -rf .venv build *.egg-info

$(RUN)/installed: pyproject.toml
	$(PYTHON) -m venv $(RUN)
	$(RUN)/bin/pip install --quiet --editable .
	touch $@

$(DEV)/installed: pyproject.toml
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install --quiet --editable ".[dev]"
	if command -v npm >/dev/null; then npm install --silent --global --prefix $(DEV) pyright@1.1.414; fi
	touch $@

$(OLDEST)/installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	sed -n '/^dependencies/,/^]/s/ *"\([^"]*\)>=\([^"]*\)",/\1==\2/p' $< > $(OLDEST)/pins.txt
	$(OLDEST)/bin/pip install --quiet --constraint $(OLDEST)/pins.txt --editable ".[plot]" hypothesis pytest
	touch $@
