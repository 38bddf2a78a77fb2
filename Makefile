PYTHON ?= python3
PYTHONS ?= 3.11 3.12 3.13 3.14
BIN := .venv/bin
OLDEST := .venv-oldest
NEWEST := .venv-transformers
C_SOURCES := $(shell find client server shared -name '*.[ch]')

.PHONY: setup demo test test-slow test-transformers test-sanitized lint bytecode bench bench-language bench-memory bench-peers soak stubs check-stubs wheel check-package fuzz

setup: .venv/ready

.venv/ready: pyproject.toml setup.py $(C_SOURCES)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[opencl,tflite,test,lint]'
	touch $@

demo: setup
	$(BIN)/python examples/demo.py

test: bytecode
	$(BIN)/pytest --numprocesses=3 --dist=worksteal -m 'not slow' $(ARGS)

test-slow: bytecode
	$(BIN)/pytest --numprocesses=2 --dist=worksteal -m slow $(ARGS)

# optimum-onnx holds .venv at transformers 4. This one has the newest, and takes the rest from .venv.
$(NEWEST)/ready: .venv/ready
	$(BIN)/python -m venv $(NEWEST)
	echo "import site; site.addsitedir('$$(echo $(CURDIR)/.venv/lib/*/site-packages)')" \
		> $$(echo $(NEWEST)/lib/*/site-packages)/base.pth
	$(NEWEST)/bin/pip install --quiet --no-warn-conflicts --upgrade transformers
	touch $@

test-transformers: bytecode $(NEWEST)/ready
	$(NEWEST)/bin/python -m pytest --numprocesses=2 --dist=loadfile \
		$(addprefix tests/integration/test_language_,requests.py engines.py) $(ARGS)

test-sanitized: setup
	tools/test_sanitized.sh $(BIN)/python $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# As an installed package has it. Without it, every new worker would compile its modules.
bytecode: setup
	$(BIN)/python -m compileall -q client server shared tests

bench: bytecode
	$(BIN)/python -m benchmarks $(ARGS)

bench-language: bytecode $(NEWEST)/ready
	$(NEWEST)/bin/python -m benchmarks --only language $(ARGS)

bench-memory: bytecode
	$(BIN)/python -m benchmarks.memory $(ARGS)

# Triton needs NumPy 1, so it has an environment of its own.
.venv-triton/ready:
	$(PYTHON) -m venv .venv-triton
	.venv-triton/bin/pip install --quiet nvidia-pytriton 'numpy<2' onnxruntime
	touch $@

bench-peers: bytecode .venv-triton/ready
	$(BIN)/pip install --quiet --editable '.[peers]'
	$(BIN)/python -m benchmarks.peers $(ARGS)

soak: setup
	$(BIN)/python -m tests.soak $(ARGS)

# Stubs load only under a protobuf at least as new as their generator, so the oldest one makes them.
$(OLDEST)/ready: tools/oldest.txt
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --requirement $<
	touch $@

stubs: $(OLDEST)/ready
	tools/stubs.sh $(OLDEST) .

check-stubs: setup $(OLDEST)/ready
	rm -rf build/stubs
	tools/stubs.sh $(OLDEST) build/stubs
	cd build/stubs && for stub in $$(find . -type f); do \
		cmp $$stub ../../$$stub || { echo "stale: run make stubs"; exit 1; }; done
	$(OLDEST)/bin/pip install --quiet --no-deps --force-reinstall .
	$(OLDEST)/bin/python examples/demo.py

wheel: setup
	tools/build_wheel.sh $(BIN) dist

check-package: setup
	tools/check_package.sh $(BIN) $(PYTHONS)

fuzz: setup
	$(BIN)/pip install --quiet --editable '.[fuzz]'
	$(BIN)/python -m tests.fuzz $(ARGS)
