# Drives CMake in $(BUILD).
#
#   make             the libraries and build/moekit
#   make run         build, then time and check one real model's layer on the best device
#   make test        all tests; those that need a GPU are skipped without one
#   make test-gpu    only those; fails without a GPU
#   make test-python the Python package's quick tests; test-python-all adds the slow ones
#   make test-sanitized    the C tests on the CPU, under ASan and UBSan
#   make docs        the tables of docs/support.md
#   make lint        formatting, clang-tidy, ruff and mypy
#   make install     under PREFIX, by default /usr/local
#   make clean
#
# CUDA_ARCHS="80 90" builds for those GPUs alone, and is remembered until CUDA_ARCHS=all.
# CMAKE_FLAGS goes to CMake as it is.

BUILD ?= build
JOBS ?= $(shell nproc)
MAKEFLAGS += --no-print-directory

empty :=
comma := ,
archs = $(subst $(empty) $(empty),;,$(strip $(subst $(comma), ,$(1))))
asked = $(if $(CUDA_ARCHS),$(if $(filter all,$(CUDA_ARCHS)),-UMOEKIT_CUDA_ARCHS,\
	"-DMOEKIT_CUDA_ARCHS=$(call archs,$(CUDA_ARCHS))"))
configure = cmake -S . -B $(BUILD) --log-level=NOTICE $(1) $(asked) $(CMAKE_FLAGS)
build = cmake --build $(BUILD) --parallel $(JOBS)
ctest = ctest --test-dir $(BUILD) --output-on-failure --no-tests=error

# To start quickly, a first `make run` builds only for this machine's devices. It leaves this mark,
# so that the next target widens the build again.
narrowed = $(BUILD)/narrowed
narrow = $(if $(CUDA_ARCHS),,$(if $(wildcard $(BUILD)/CMakeCache.txt),$(wildcard $(narrowed)),yes))

.PHONY: all run test test-gpu test-python test-python-all test-sanitized docs lint install clean packages configure tests-built
.NOTPARALLEL:

all: configure
	@$(build) --target shared static command

run: $(if $(narrow),packages,configure)
ifneq ($(narrow),)
	@mkdir -p $(BUILD) && touch $(narrowed)
	@$(call configure,$$(scripts/local-cuda-flags))
endif
	@$(build) --target command
	$(BUILD)/moekit bench examples/qwen3-30b-a3b --load-format dummy --tokens 1,64

test: tests-built
	@$(ctest)

# The tests themselves are skipped where the command finds no GPU.
test-gpu: tests-built
	@$(BUILD)/moekit explain examples/qwen3-30b-a3b --device cuda >/dev/null
	@$(ctest) --label-regex gpu

test-python: all
	@scripts/test-python $(BUILD) -m 'not slow'

test-python-all: all
	@scripts/test-python $(BUILD)

test-sanitized:
	@scripts/install-packages lint
	@scripts/test-sanitized

docs: configure
	@$(build) --target support_matrix
	$(BUILD)/tests/support_matrix <docs/support.md >$(BUILD)/support.md
	mv $(BUILD)/support.md docs/support.md

lint: configure
	@scripts/lint $(BUILD)

install: all
	@cmake --install $(BUILD) $(if $(PREFIX),--prefix "$(PREFIX)")

clean:
	@if [ -f $(BUILD)/CMakeCache.txt ]; then rm -rf $(BUILD); fi

packages:
	@scripts/install-packages

configure: packages
	@$(call configure,$(if $(wildcard $(narrowed)),-UMOEKIT_CUDA -UMOEKIT_CUDA_ARCHS))
	@rm -f $(narrowed)

tests-built: configure
	@$(build)
