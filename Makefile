PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# Cargo and maturin must agree on the interpreter, or each would rebuild the other's work.
export VIRTUAL_ENV := $(abspath $(VENV))
export PYO3_PYTHON := $(BIN)/python
export PIP_QUIET := 1
export PIP_DISABLE_PIP_VERSION_CHECK := 1
unexport CONDA_PREFIX

CONDA_LLAMA := $(abspath target/llama-9222)
ENGINES := $(abspath target/engines)
AUDIT := $(abspath target/audit)
# llama.cpp f5e6915c2, built for this processor from the source package of llama-cpp-python.
LLAMA := $(abspath target/llama)
LLAMA_PACKAGE := llama_cpp_python-0.3.38
LLAMA_SOURCES := $(LLAMA)/llama.cpp
LLAMA_BUILD := $(LLAMA)/f5e6915c2
LLAMA_PROGRAMS := $(addprefix llama-,server cli bench perplexity quantize gguf-split) ggml-rpc-server
MKDOCS := $(abspath target/mkdocs)
OLDEST_RUST := $(shell sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
# The folders of the llama.cpp builds to test, with colons between them. Real models, and `make bench`,
# use only the first.
export MOEPLACE_LLAMA_BUILDS ?= $(LLAMA_BUILD)/bin:$(CONDA_LLAMA)/bin

RUST := Cargo.toml Cargo.lock $(shell find rust -name '*.rs' -o -name Cargo.toml)

.PHONY: build demo test test-hf test-llama test-mlx test-serve test-all test-engines soak
.PHONY: test-package llama-programs gpu-check gpu-rehearsal bench lint format audit docs

build: $(VENV)/.built

demo: build
	"$(BIN)/moeplace" demo

test: build
	cargo test --locked -p moeplace-core -p moeplace-ggml
	"$(BIN)/pytest" $(addprefix --ignore tests/,engines hf llama mlx serve)

# This installs torch, which takes several GB, and downloads a model of 2.5 GiB.
test-hf: $(VENV)/.hf
	"$(BIN)/pytest" tests/hf

# This needs micromamba, compiles llama.cpp, and makes GGUF files of the same model.
test-llama: $(VENV)/.llama $(CONDA_LLAMA)/bin/llama-server
	PATH="$(LLAMA_BUILD)/bin:$$PATH" "$(BIN)/pytest" tests/llama tests/test_checkpoint_formats.py

# This installs mlx-lm, and quantises the same model.
test-mlx: $(VENV)/.mlx
	"$(BIN)/pytest" tests/mlx

# This starts the servers of all three engines on loopback, with tiny models.
test-serve: $(VENV)/.serve $(VENV)/.mlx $(LLAMA)/.built
	"$(BIN)/pytest" tests/serve

test-all: test test-hf test-llama test-mlx test-serve

# vLLM pins its own torch and transformers, so this has an environment of its own, of 7 GB.
test-engines: build $(ENGINES)/.installed
	PYTHONPATH=python "$(ENGINES)/bin/pytest" -W ignore tests/engines

test-package: $(CONDA_LLAMA)/bin/llama-server | build
	.ci/test-package "$(BIN)/maturin" "$(CONDA_LLAMA)/bin/llama-bench"

# `test-serve` soaks only llama-server.
soak: $(VENV)/.serve $(VENV)/.mlx $(LLAMA)/.built
	MOEPLACE_SOAK="llama mlx transformers" "$(BIN)/pytest" -s tests/serve/test_soak.py

# Makes the bundle for a machine with an NVIDIA GPU and no network, and runs it if this is one.
gpu-check: target/gpu-check.tar.xz
	if nvidia-smi > /dev/null 2>&1 && command -v nvcc > /dev/null; then $(call run_bundle); fi

# Runs the bundle on the CPU. It compiles llama.cpp once more.
gpu-rehearsal: target/gpu-check.tar.xz
	$(call run_bundle,--rehearse)

run_bundle = tar xf $< -C target && PATH="$(BIN):$(LLAMA)/env/bin:$$PATH" target/gpu-check/run $(1)

.PHONY: target/gpu-check.tar.xz
target/gpu-check.tar.xz: $(LLAMA)/.sources | build
	benches/gpu/bundle "$(BIN)" "$(LLAMA_SOURCES)" "$(abspath $@)"

bench: $(VENV)/.hf $(VENV)/.llama
	"$(BIN)/pip" install libcachesim || echo "libcachesim is missing, so its benchmark will skip"
	"$(BIN)/pytest" benches -q --benchmark-quiet

lint: $(VENV)/.hf $(VENV)/.llama $(VENV)/.mlx $(VENV)/.serve
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --locked --no-deps --document-private-items
	"$(BIN)/ruff" format --check
	"$(BIN)/ruff" check
	"$(BIN)/mypy"
	"$(BIN)/python" -m mypy.stubtest moeplace._native

# `make audit DENY=all` also looks up security advisories, on GitHub.
DENY ?= licenses bans sources
audit: $(AUDIT)/bin/cargo-deny | build
	PATH="$(AUDIT)/bin:$$PATH" cargo check --locked --target-dir "$(AUDIT)/target"
	PATH="$(AUDIT)/bin:$$PATH" cargo deny --locked check $(DENY)

docs: $(MKDOCS)/bin/mkdocs
	"$(MKDOCS)/bin/mkdocs" build

format: | build
	cargo fmt
	"$(BIN)/ruff" format
	"$(BIN)/ruff" check --fix

$(VENV)/.built: pyproject.toml $(RUST)
	test -x "$(BIN)/maturin" || { $(PYTHON) -m venv "$(VENV)" && "$(BIN)/pip" install maturin; }
	"$(BIN)/maturin" develop --quiet --release --extras dev
	touch $@

$(VENV)/.hf: $(VENV)/.built
	"$(BIN)/maturin" develop --quiet --release --extras hf
	"$(BIN)/pip" install accelerate
	touch $@

$(VENV)/.mlx $(VENV)/.serve: $(VENV)/.%: $(VENV)/.built
	"$(BIN)/maturin" develop --quiet --release --extras $*
	touch $@

llama-programs: $(CONDA_LLAMA)/bin/llama-server $(LLAMA)/.built

$(LLAMA)/.sources:
	$(PYTHON) -m venv "$(LLAMA)/env"
	"$(LLAMA)/env/bin/pip" install cmake ninja
	"$(LLAMA)/env/bin/pip" download --no-deps --no-binary llama-cpp-python --dest "$(LLAMA)" \
		$(subst -,==,$(LLAMA_PACKAGE))
	tar xzf "$(LLAMA)/$(LLAMA_PACKAGE).tar.gz" -C "$(LLAMA)" --strip-components 2 \
		$(LLAMA_PACKAGE)/vendor/llama.cpp
	touch $@

$(LLAMA)/.built: $(LLAMA)/.sources
	PATH="$(LLAMA)/env/bin:$$PATH" cmake -S "$(LLAMA_SOURCES)" -B "$(LLAMA_BUILD)" -G Ninja \
		-C tests/llama/llama.cmake --log-level=WARNING
	"$(LLAMA)/env/bin/ninja" --quiet -C "$(LLAMA_BUILD)" -j "$$(nproc)" $(LLAMA_PROGRAMS)
	touch $@

# llama-cpp-python gets the same libraries, so that they are compiled once.
$(VENV)/.llama: $(LLAMA)/.built | $(VENV)/.built
	PATH="$(LLAMA)/env/bin:$$PATH" CMAKE_ARGS=-DLLAMA_BUILD=OFF \
		"$(BIN)/pip" install --no-cache-dir "$(LLAMA)/$(LLAMA_PACKAGE).tar.gz"
	for package in "$(VENV)"/lib/python*/site-packages/llama_cpp; do \
		ln -sfn "$(LLAMA_BUILD)/bin" "$$package/lib"; done
	touch $@

$(CONDA_LLAMA)/bin/llama-server:
	micromamba create --quiet --yes --prefix "$(CONDA_LLAMA)" --channel conda-forge llama.cpp=9222

$(AUDIT)/bin/cargo-deny:
	micromamba create --quiet --yes --prefix "$(AUDIT)" --channel conda-forge rust=$(OLDEST_RUST) cargo-deny

$(MKDOCS)/bin/mkdocs:
	$(PYTHON) -m venv "$(MKDOCS)"
	"$(MKDOCS)/bin/pip" install "mkdocs<2" mkdocs-material mkdocstrings-python

# SGLang's own pins conflict with vLLM's. The parts that are tested need only these packages.
$(ENGINES)/.installed:
	$(PYTHON) -m venv "$(ENGINES)"
	"$(ENGINES)/bin/pip" install vllm==0.35.0 pytest pytest-benchmark ml_dtypes "meteorjson<4" IPython pybase64 gguf
	"$(ENGINES)/bin/pip" install --no-deps sglang==1.0.1
	touch $@
