PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALLED := .venv/.installed
TYPED := build/typed/ktir
REV ?= HEAD

.PHONY: demo test models replay lint typecheck

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py out/demo

test: $(INSTALLED)
	$(BIN)/lit -sv .
	$(BIN)/pytest -q -n 2

models: $(INSTALLED)
	$(BIN)/pytest -q -m models $(ARGS)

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
