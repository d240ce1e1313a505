# Every target sets up what it needs, in $(VENV). CONTRIBUTING.md describes the variables.
PYTHON ?= python3
VENV ?= .venv
TF_VERSION ?= 2.22

ifneq ($(shell nvidia-smi -L 2>/dev/null | grep ^GPU),)
TENSORFLOW ?= tensorflow[and-cuda]
else
TENSORFLOW ?= $(if $(filter x86_64,$(shell uname -m)),tensorflow-cpu,tensorflow)
endif
TF_OPTIM_CUDA ?= AUTO
export TF_OPTIM_CUDA

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check install --quiet
LIBRARY := tf_optim/_backends/native/libtf_optim_core.so
CXX_FILES := $(shell find cc tests -name '*.h' -o -name '*.cc')
# Named for the settings, so that a change of settings sets up again.
SETTINGS := $(VENV)/settings-$(subst [,-,$(subst ],,$(TENSORFLOW)))-$(TF_VERSION)-$(TF_OPTIM_CUDA)

.PHONY: build demo test test-all bench docs wheel lint format clean

build: $(LIBRARY)

demo: build
	$(BIN)/tf-optim train $(ARGS)

test test-all: export TF_OPTIM_REQUIRE_NATIVE = 1
test: build
	$(BIN)/python -m pytest -n 2 -m 'not slow' $(ARGS)

test-all: build
	$(BIN)/python -m pytest -n 2 $(ARGS)

bench: build
	$(BIN)/tf-optim bench $(ARGS)

docs: | $(BIN)/mkdocs
	PATH="$(abspath $(BIN)):$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build --strict $(ARGS)

# It has a small environment of its own, with no TensorFlow.
wheel:
	test -x build/wheel/venv/bin/pip || $(PYTHON) -m venv build/wheel/venv
	build/wheel/venv/bin/python -m pip --disable-pip-version-check install --quiet \
		auditwheel cmake ninja 'setuptools>=70.1'
	PATH="$(CURDIR)/build/wheel/venv/bin:$$PATH" python -m build_support.wheel $(ARGS)

lint: | $(BIN)/ruff
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/check_explicit.py
	@echo clang-format && $(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: | $(BIN)/ruff
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_FILES)

clean:
	rm -rf build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache
	rm -f $(dir $(LIBRARY))*.so tf_optim/_backends/native/build_info.json tf_optim_kernels.*.so

$(SETTINGS):
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) '$(TENSORFLOW)==$(TF_VERSION).*'
# tf-keras would bring `tensorflow` along, even beside `tensorflow-cpu`.
ifneq ($(TF_VERSION),2.15)
	$(PIP) --no-deps 'tf-keras==$(TF_VERSION).*'
endif
	rm -f $(VENV)/settings-* && touch $@

$(LIBRARY): $(SETTINGS) pyproject.toml setup.py CMakeLists.txt $(wildcard cmake/* build_support/*.py build_support/*.sh) \
		$(filter cc/%,$(CXX_FILES))
	@echo "Compiling the kernels. The first build takes a few minutes."
	$(PIP) --editable '.[test]'

$(BIN)/ruff: setup.py | $(LIBRARY)
	$(PIP) --editable '.[lint]' && touch $@

$(BIN)/mkdocs: setup.py | $(LIBRARY)
	$(PIP) --editable '.[docs]' && touch $@
