PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint tests/constraints.txt
EXTRAS := aiohttp,mcp,otel,postgres,temporal
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# These reach the job through its environment, unexpanded, so any quote or $ in them stays text.
# Only the command line sets them: a BASE_URL left over in the shell must not receive a key.
get_command_line_value = $(if $(findstring command line,$(origin $1)),$(value $1))
override MODEL := $(call get_command_line_value,MODEL)
override BASE_URL := $(call get_command_line_value,BASE_URL)
override PROMPT := $(call get_command_line_value,PROMPT)
export MODEL BASE_URL PROMPT

SEEDS ?= 300
FIRST ?= 0

.PHONY: help run test test-fast lint coverage bench bench-features bench-docs simulate setup model pins

help:
	@echo 'make run       run a job on a small local model, or MODEL=vendor:name [BASE_URL=] [PROMPT=]'
	@echo 'make test      run the tests; ARGS= goes to pytest'
	@echo 'make test-fast run the unit tests, in under a minute'
	@echo 'make lint      check style, types and the direction of imports'
	@echo 'make coverage  run the tests and check their coverage'
	@echo 'make bench     compare CPU with other agent loops: [DRIVERS=] [WORKLOADS=] [REPEAT=]'
	@echo 'make bench-features  time each feature at two sizes, and under load: [ONLY=]'
	@echo 'make bench-docs      write the results of both into docs/performance.md'
	@echo 'make simulate  run SEEDS=N simulations, from seed FIRST=K'
	@echo 'make pins      move the pinned development versions to the latest releases'

run: .venv/.for-run
	@$(if $(MODEL)$(BASE_URL),,$(BIN)/python -m tests.local_model) $(BIN)/python docs/examples/first_job.py

test: setup
	-@$(BIN)/python -m tests.local_model  # if the download fails, the model's tests report it
	$(PYTEST) $(ARGS)

FAST_TESTS := kernel providers/protocols test_reference.py
test-fast: setup
	$(PYTEST) --ignore-glob='*local_model*' -m 'not threads' $(addprefix tests/,$(FAST_TESTS)) $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

KERNEL := agentloop/kernel/*,agentloop/loop.py,agentloop/stream.py
coverage: override ARGS += --cov=agentloop --cov=providers --cov=tools --cov-branch --cov-report=
coverage: test
	$(BIN)/coverage report --show-missing --skip-covered --precision=1 --include='$(KERNEL)' --fail-under=100
	$(BIN)/coverage report --show-missing --skip-covered --precision=1 --omit='$(KERNEL)' --fail-under=95

bench: setup
	$(BIN)/python -m tests.bench $(if $(DRIVERS),--drivers $(DRIVERS)) \
		$(if $(WORKLOADS),--workloads $(WORKLOADS)) $(if $(REPEAT),--repeat $(REPEAT))

bench-features: setup
	$(BIN)/python -m tests.bench.features $(if $(ONLY),--only '$(ONLY)')

bench-docs: setup
	$(BIN)/python -m tests.bench.page

simulate: setup
	$(BIN)/python -m tests.simulation --seeds $(SEEDS) --first $(FIRST)

setup: .venv/.for-development

model: .venv/.for-run
	@$(BIN)/python -m tests.local_model

pins:
	$(PYTHON) -m venv --clear .cache/pins
	.cache/pins/bin/pip install --quiet --editable '.[$(EXTRAS)]' --requirement tests/requirements.txt
	.cache/pins/bin/pip freeze --all --exclude pip --exclude-editable > tests/constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("agentloop needs Python 3.15 or later: name one with make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/.for-run: pyproject.toml tests/constraints.txt tests/local_model/requirements.txt | $(BIN)/pip
	@echo 'Installing agentloop into .venv' >&2
	@$(INSTALL) --editable . --requirement tests/local_model/requirements.txt
	@touch $@

.venv/.for-development: pyproject.toml tests/constraints.txt tests/requirements.txt tests/local_model/requirements.txt | $(BIN)/pip
	@echo 'Installing agentloop and the development tools into .venv' >&2
	@$(INSTALL) --editable '.[$(EXTRAS)]' --requirement tests/requirements.txt
	@touch $@ .venv/.for-run
