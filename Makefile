PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest

.PHONY: setup demo test lint bench soak stubs check-stubs

setup: .venv/ready

.venv/ready: pyproject.toml setup.py shared/nnburst_shared/channel/_polling.c
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[opencl,tflite,test,lint]'
	touch $@

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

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
