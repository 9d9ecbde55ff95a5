# The short way in. Each target installs what it lacks; docs/testing.md has the details.

BUILD ?= build
VENV ?= .venv
VLLM_VENV ?= $(VENV)/vllm
PYTHON ?= python3
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=

# CMake reads this only when it makes a new build folder.
export CMAKE_GENERATOR ?= $(if $(shell command -v ninja),Ninja,Unix Makefiles)

python = "$(abspath $(VENV))/bin/python"
package = "$(abspath $(BUILD))/python"
with_tests = -DTILEFISH_TESTS=ON
with_python = -DTILEFISH_PYTHON=ON -DPython_EXECUTABLE=$(python) \
              -DTILEFISH_DLPACK_INCLUDE="$(abspath $(VENV))/include"
need = PYTHON=$(PYTHON) scripts/need.sh

# All targets share one folder, so the kernels are compiled once.
configure = cmake -S . -B $(1) -DTILEFISH_TESTS=OFF -DTILEFISH_PYTHON=OFF $(2) $(CMAKE_FLAGS)
compile = $(call configure,$(BUILD),$(1)) && cmake --build $(BUILD) --parallel $(JOBS)

.PHONY: build run test test-c test-python test-oldest test-vllm lint clean tools
.NOTPARALLEL:

build: tools
	$(call compile)

run: build
	$(BUILD)/tilefish demo

test: test-c test-python

# Without cmocka, CTest lists the unit tests as skipped and still runs `tilefish check`.
test-c: tools
	@$(need) cmocka || echo "Going on without the unit tests."
	$(call compile,$(with_tests))
	ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error

test-python: tools
	@$(need) python
	$(PYTHON) scripts/make_venv.py $(VENV) test
	$(call compile,$(with_python))
	PYTHONPATH=$(package) $(python) -m pytest tests/python tests/examples

# The oldest supported PyTorch and transformers, in their own environment. Python is at most 3.12.
test-oldest: tools
	@$(need) python
	$(PYTHON) scripts/make_venv.py $(VENV) test
	$(call compile,$(with_python))
	$(PYTHON) -m venv $(BUILD)/oldest
	$(BUILD)/oldest/bin/pip install --quiet --no-compile torch==2.5.1 transformers==5.17.0 accelerate \
	    pytest scipy
	PYTHONPATH=$(package) $(BUILD)/oldest/bin/python -m pytest -m "not cuda" \
	    $(patsubst %,tests/python/test_%.py,compile block_sparse nn route_sdpa released \
	    from_pretrained load_model saving optimize batching)

# vLLM pins its own PyTorch, so it has its own environment. The extension serves both.
test-vllm: tools
	@$(need) python c++
	$(PYTHON) scripts/make_venv.py $(VENV) test
	$(call compile,$(with_python))
	tests/vllm/run.sh $(PYTHON) $(VLLM_VENV) $(BUILD)

lint: tools
	@$(need) cmocka python clang-format clang-tidy
	$(PYTHON) scripts/make_venv.py $(VENV) lint
	$(call configure,$(BUILD)/lint,$(with_tests) $(with_python))
	scripts/lint.sh $(BUILD)/lint $(python) $(JOBS)

clean:
	if [ -e $(BUILD)/CMakeCache.txt ] || [ -d $(BUILD)/lint ]; then rm -rf $(BUILD); fi
	rm -rf .hypothesis .mypy_cache .pytest_cache .ruff_cache

tools:
	@$(need) compiler cmake
