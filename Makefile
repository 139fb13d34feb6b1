PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= $(shell command -v python$(PYTHON_VERSION) || echo python3)
COMMA := ,
BIN := .venv/bin
GENERATORS := .venv/generators
PROTOS := $(wildcard proto/suel_proto/v1/*.proto)

PYTHON_ERROR = suel needs Python $(PYTHON_VERSION) or later, and $(PYTHON) is older or missing. \
	Install it, then run make again with python$(PYTHON_VERSION) on the PATH or with PYTHON=/path/to/python.
WHEEL_ERROR = pip could not install the dependencies as wheels. If it found no matching distribution, \
	check your connection to the package index. If that works, this platform or Python has no wheel: \
	use CPython $(PYTHON_VERSION) on 64-bit Linux with glibc, or build deploy/Dockerfile.

is_supported = $(1) -c 'import sys; sys.exit(sys.version_info < ($(subst .,$(COMMA),$(PYTHON_VERSION))))' 2>/dev/null
install_wheels = @echo "Installing $(2) into .venv"; \
	$(BIN)/pip install --quiet --only-binary :all: --constraint constraints.txt --editable $(1) \
	|| { echo "$(WHEEL_ERROR)" >&2; exit 1; }

.PHONY: install demo test lint proto check-proto check-install check-venv

install: .venv/installed

# Runs every time, and recreates .venv unless its interpreter is recent enough and has pip.
.venv/pyvenv.cfg: check-venv
	@$(call is_supported,$(BIN)/python) && test -x $(BIN)/pip || { \
		$(call is_supported,$(PYTHON)) || { echo "$(PYTHON_ERROR)" >&2; exit 1; }; \
		$(PYTHON) -m venv --clear .venv; }

.venv/runtime-installed: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(call install_wheels,.,suel)
	@touch $@

.venv/installed: .venv/runtime-installed
	$(call install_wheels,'.[test$(COMMA)lint]',the test and lint tools)
	@touch $@

demo: .venv/runtime-installed
	$(BIN)/suel demo

# Tests start hundreds of processes, and each would compile the source if bytecode caching is off.
test: install
	$(BIN)/python -m compileall -q suel proto client server tools
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(GENERATORS)/installed: .venv/pyvenv.cfg proto/generators.txt
	$(BIN)/python -m venv --clear $(GENERATORS)
	$(GENERATORS)/bin/pip install --quiet --only-binary :all: --requirement proto/generators.txt
	touch $@

proto: $(GENERATORS)/installed
	$(GENERATORS)/bin/buf lint proto
	PATH="$(abspath $(GENERATORS))/bin:$$PATH" python -m grpc_tools.protoc -Iproto \
		--python_out=proto --mypy_out=quiet:proto $(PROTOS)
	PATH="$(abspath $(GENERATORS))/bin:$$PATH" python -m grpc_tools.protoc -Iproto \
		--grpc_python_out=proto --mypy_grpc_out=quiet:proto proto/suel_proto/v1/coordinator.proto

check-proto: proto
	git diff --exit-code -- proto/suel_proto/v1

check-install: .venv/pyvenv.cfg
	.ci/install $(BIN)/python
