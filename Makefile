# Every target sets up its own virtual environment. Override with: make PYTHON=python3.13 VENV=...
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
# With EXTRAS=dev, torch is not installed and its tests are skipped.
EXTRAS ?= dev,dev-torch
CONSTRAINTS ?= constraints/tested.txt

BIN := $(abspath $(VENV))/bin
RUNTIME := $(VENV)/.installed
DEVELOPMENT := $(VENV)/.installed-dev
TYPED := build/typed

.PHONY: run test test-lowest pytest lit lint docs reference accept operators fuzz bench clean

run: $(RUNTIME)
	$(BIN)/python examples/mlp.py

test: lit
	$(MAKE) pytest

test-lowest:
	$(MAKE) test VENV=build/lowest EXTRAS=dev CONSTRAINTS=constraints/lowest.txt

# With -P, transformers does not take the folder kernels/ for its own package of that name.
pytest: $(DEVELOPMENT)
	PATH="$(BIN):$$PATH" $(BIN)/python -P -m pytest -q -n $(JOBS)

lit: $(DEVELOPMENT)
	$(BIN)/lit --succinct --verbose -j $(JOBS) lit_tests

# mypy cannot follow the folder mapping of an editable install, so it checks an installed wheel.
lint: $(DEVELOPMENT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(TYPED) build/lib
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $(TYPED) .
	cd $(TYPED) && $(BIN)/mypy --config-file "$(CURDIR)/pyproject.toml" \
		--cache-dir "$(CURDIR)/.mypy_cache" -p npuc

docs: $(DEVELOPMENT)
	$(BIN)/mkdocs build

reference: $(DEVELOPMENT)
	$(BIN)/python -P scripts/write_reference.py

accept: $(RUNTIME)
	$(BIN)/python benchmarks/accept.py

operators: $(DEVELOPMENT)
	mkdir -p build
	$(BIN)/python benchmarks/torch_operators.py --jobs $(JOBS) --record build/operators.jsonl

fuzz: $(RUNTIME)
	$(BIN)/python benchmarks/fuzz.py --count 2000 --jobs $(JOBS)

bench: $(RUNTIME)
	set -e; for script in benchmarks/bench_*.py; do $(BIN)/python $$script; done

clean:
	rm -rf build *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "npuc needs Python 3.11 or later: make PYTHON=python3.11" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(RUNTIME): pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable .
	touch $@

$(DEVELOPMENT): pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable '.[$(EXTRAS)]'
	touch $@ $(RUNTIME)
