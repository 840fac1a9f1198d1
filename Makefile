PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALLED := .venv/.installed
VLLM := .venv-vllm
TITAN := .venv-torchtitan
TYPED := build/typed/ktir
REV ?= HEAD
QUICK := $(addprefix test/,test_imports.py machine/test_layout.py machine/test_geometry.py \
	models/test_field_cases.py runtime/test_releases.py planning/test_golden_plans.py \
	planning/test_small_target.py planning/test_steps_pay.py sim/test_faults.py \
	superdsc/emit/test_programs.py)

.PHONY: demo quick test test-slow goldens models replay lint typecheck vllm test-vllm test-torchtitan

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py out/demo

quick: lint
	$(BIN)/lit -sv .
	$(BIN)/pytest -q -n 2 $(QUICK)

test: $(INSTALLED)
	$(BIN)/lit -sv .
	$(BIN)/pytest -q -n 2

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -n 2 -m 'slow and not models' $(ARGS)

goldens: $(INSTALLED)
	EXPECTTEST_ACCEPT=1 $(BIN)/pytest -q test/planning/test_golden_plans.py

models: $(INSTALLED)
	$(BIN)/pytest -q -m models $(ARGS)

vllm: $(VLLM)/.installed

test-vllm: vllm
	$(VLLM)/bin/pytest -q -m 'not models' test/integrations/vllm $(ARGS)

test-torchtitan: $(TITAN)/.installed
	$(TITAN)/bin/pytest -q -m slow test/integrations/device/test_torchtitan.py $(ARGS)

replay: $(INSTALLED)
	$(BIN)/python -m benchmarks.replay $(REV) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy does not follow the package mapping in pyproject.toml, so it reads a tree of links.
typecheck: $(INSTALLED)
	rm -rf $(TYPED) && mkdir -p $(TYPED)
	ln -s $(addprefix $(CURDIR)/,$(wildcard ktir/*) dialect passes tools) $(TYPED)
	cd build/typed && $(BIN)/mypy --config-file $(CURDIR)/pyproject.toml -p ktir

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[hf,dev]'
	touch $@

# vLLM needs an older NumPy than the one that is pinned, so it has an environment of its own.
$(VLLM)/.installed: pyproject.toml constraints.txt ktir/integrations/vllm/install.py
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/pip install --quiet --constraint constraints.txt --editable '.[hf,dev]'
	$(VLLM)/bin/python -m ktir.integrations.vllm.install
	touch $@

# torchtitan brings Triton and much else, which the other tests should not come to rely on.
$(TITAN)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(TITAN)
	$(TITAN)/bin/pip install --quiet --constraint constraints.txt --editable '.[hf,dev,torchtitan]'
	touch $@
