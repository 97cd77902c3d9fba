PYTHON ?= python3
VENV ?= .venv
PORT ?= 8000
BIN := $(VENV)/bin

.PHONY: demo demo-celery test test-third-party lint bench chaos simulate

# Requires only Python. The demo stores its data in .demo/.
demo: $(VENV)/.has-package
	@$(BIN)/python manage.py demo --port $(PORT)

# Requires a broker: Redis on its default port, or the one in CELERY_BROKER_URL.
demo-celery: $(VENV)/.has-package
	@SAGAS_DEMO_RUNNER=celery $(BIN)/python manage.py demo --port $(PORT)

# Requires no external service. .ci/run also runs the tests that are excluded here.
test: $(VENV)/.has-group-test
	$(BIN)/python -m pytest -q -m "not (browser or services or install)" $(ARGS)

# The packages' own deprecation warnings are not errors here.
test-third-party: $(VENV)/.has-group-test $(VENV)/.has-group-third-party
	$(BIN)/python -m pytest -q -o addopts= -o filterwarnings= --disable-warnings --no-migrations \
		--ds tests.integration.third_party.settings tests/integration/third_party $(ARGS)

LINTERS := lint-code lint-format lint-types lint-imports lint-migrations
.PHONY: $(LINTERS)
lint: $(LINTERS)
$(LINTERS): $(VENV)/.has-group-dev

lint-code:
	$(BIN)/ruff check .
lint-format:
	$(BIN)/ruff format --check .
lint-types:
	$(BIN)/mypy
lint-imports:
	$(BIN)/lint-imports
lint-migrations:
	$(BIN)/python -m django makemigrations --check --dry-run --settings tests.site.bare_settings
	$(BIN)/python manage.py makemigrations --check --dry-run

bench: $(VENV)/.has-group-test $(VENV)/.has-group-bench
	$(BIN)/python -m benchmarks $(ARGS)

chaos: $(VENV)/.has-group-test
	$(BIN)/python -m tests.integration.chaos $(ARGS)

simulate: $(VENV)/.has-group-test
	$(BIN)/python -m tests.integration.differential
	SAGAS_SIMULATIONS=20000 $(BIN)/python -m pytest -q tests/integration/simulation $(ARGS)

$(VENV)/.has-package: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("Python 3.15 or later is required. Select it with PYTHON, for example: make demo PYTHON=python3.15")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[fsm,celery,postgres,openapi,holidays]"
	@touch $@

$(VENV)/.has-group-%: $(VENV)/.has-package
	$(BIN)/python -m pip install --quiet --group $*
	@touch $@
