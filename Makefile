PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: demo test docs

demo: .venv/.package
	$(BIN)/python examples/demo.py

test: .venv/.test
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

docs: .venv/.docs
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/mkdocs build

.venv/.docs: .venv/.package
	$(BIN)/pip install --quiet --editable ".[docs]"
	touch $@

.venv/.package: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.test: .venv/.package
	$(BIN)/pip install --quiet --editable ".[test]"
	touch $@
