# Every target sets up what it needs, in .venv and the cache folder.
PYTHON ?= python3
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kvgate
export PATH := $(CURDIR)/.venv/bin:$(PATH):$(HOME)/.cargo/bin:$(CACHE)/tools/bin
export VIRTUAL_ENV := $(CURDIR)/.venv
export UV := $(CURDIR)/.venv/bin/uv
export PEERS := $(CACHE)/peers
BIN := .venv/bin

.PHONY: several soak test-cluster tools bench on-time study peers demo test lint test-engines l4 build rust

demo: build
	$(BIN)/kvgate demo

# The Python tests mostly wait, so the Rust tests build and run beside them.
test: build tools
	log=$$(mktemp); nice -n 19 cargo test --quiet --workspace --exclude kvgate-python >$$log 2>&1 & \
	$(BIN)/pytest; status=$$?; wait $$! || status=$$?; cat $$log; rm $$log; exit $$status

lint: $(BIN)/.installed rust
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	cargo fmt --check
	cargo clippy --quiet --workspace --all-targets -- -D warnings

# Real engines on the CPU, or those named by VLLM_URLS and SGLANG_URL.
test-engines: build
	$(if $(VLLM_URLS)$(SGLANG_URL),,bash tests/engines/run.sh $(CACHE)/engines) $(BIN)/pytest -o addopts= -W ignore::DeprecationWarning -s -v tests/engines

# The L4 benchmark, on simulated replicas or those named by URLS. ARGS="--seconds 5" makes it short.
l4: build
	$(BIN)/python -m loadtest.bench.l4 $(if $(URLS),--urls $(URLS)) $(ARGS)

# One hop's cost beside the peers', and how a decision's cost grows. Needs Linux, two cores and nginx.
bench: build peers
	cargo build --quiet --release -p kvgate-hop
	$(BIN)/python -m loadtest.bench.hop $(ARGS)
	cargo bench --quiet -p kvgate-core --bench decision -- --warm-up-time 0.5 --measurement-time 1.5

# Requests on time beside the peers, over HTTP. TRACE names Mooncake's conversation trace.
on-time: build peers
	$(BIN)/python -m loadtest.bench.on_time $(if $(TRACE),--trace $(TRACE)) $(ARGS)

# The scheduler on the virtual clock: curves, do-no-harm and ablations.
study: build
	$(BIN)/python -m loadtest.bench.study $(if $(TRACE),--trace $(TRACE))

# Two gateways on one budget beside one. Needs nginx.
several: build tools
	$(BIN)/python -m loadtest.bench.several $(if $(TRACE),--trace $(TRACE))

# Ten minutes of overload, cancellations, slow readers and killed replicas.
soak: build
	$(BIN)/python -m loadtest.soak $(ARGS)

# Discovery and the chart against a real Kubernetes API server.
test-cluster: build
	bash tests/cluster/run.sh $(CACHE)/cluster

tools:
	bash tests/install_tools.sh $(CACHE)/tools

peers: $(BIN)/.installed
	bash loadtest/harness/install_peers.sh $(PEERS)

build: $(BIN)/.installed rust
	$(BIN)/maturin develop --quiet --release --uv

rust:
	@command -v cargo >/dev/null || { echo "kvgate builds with Rust 1.88 or newer. Install it from https://rustup.rs, then run make again."; exit 1; }
	@command -v cc >/dev/null || { echo "Rust needs a C linker. Install build-essential, or Xcode's command line tools."; exit 1; }

$(BIN)/.installed: pyproject.toml | rust
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kvgate needs Python 3.11 or newer. Run make with PYTHON=python3.11.")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv
	$(UV) pip install --quiet --requirements pyproject.toml --all-extras --group dev
	touch $@
