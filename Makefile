PYTHON ?= python3
BIN := .venv/bin
COMPILEALL := $(BIN)/python -m compileall

.PHONY: install serve test test-quick test-ray test-all lint wheels

install: .venv/installed

.venv/installed: pyproject.toml deploy/constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Eyrie needs Python 3.11 or newer: try make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint deploy/constraints.txt --editable '.[dev]'
	@# On every core, where pip would use one. A few packages ship files for other Pythons.
	$(COMPILEALL) -qq -j 0 .venv/lib || true
	touch $@

.venv/clients-installed: .venv/installed
	$(BIN)/pip install --constraint deploy/constraints.txt --editable '.[clients]'
	touch $@

# make serve ARGS='--port 8001'
serve: install
	exec $(BIN)/eyrie serve $(ARGS)

# What the GPU check and the kernel tests need beside torch and transformers, where there is no network.
wheels: WHEELS_PYTHON ?= 3.12
wheels:
	rm -rf .whl
	$(PYTHON) -m pip download --dest .whl --constraint deploy/constraints.txt --no-deps \
		--only-binary :all: --python-version $(WHEELS_PYTHON) \
		--platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64 \
		annotated-types msgspec pillow pillow-heif pydantic pydantic-core pyzmq \
		typing-extensions typing-inspection \
		hypothesis iniconfig llguidance pluggy pytest sortedcontainers

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# make test ARGS='-k prefix_cache'
test: lint
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(MAKE) test-quick
	$(MAKE) test-ray
endif

test-quick: install
	$(BIN)/pytest -m 'not (real or ray)' --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

test-ray: install
	$(BIN)/pytest -m 'real or ray' $(ARGS)

test-all: lint .venv/clients-installed
	$(BIN)/pytest --slow $(ARGS)
