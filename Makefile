PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/base
	$(BIN)/fetaltrack demo

# Many tests start a process, which would otherwise compile the sources again wherever Python writes no bytecode.
test: .venv/dev
	$(BIN)/python -m compileall -q proto engines tracker tools bench
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# mypy and import-linter need the packages' parent directory to be named fetaltrack.
lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	link=$$(mktemp -d) && trap 'rm -r "$$link"' EXIT && ln -s "$(CURDIR)" "$$link/fetaltrack" && cd "$$link" && \
	"$(CURDIR)/$(BIN)/lint-imports" --no-logo --no-cache fetaltrack/pyproject.toml && \
	"$(CURDIR)/$(BIN)/mypy" --config-file fetaltrack/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" \
		$(addprefix -p fetaltrack.,proto engines tracker tools bench)

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev: .venv/base
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
