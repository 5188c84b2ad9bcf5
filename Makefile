PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KILLS ?= 1000
SEED ?= 1
OUT ?= gpu-proof
TORCH := torch==2.13.0

.PHONY: test-llama bench-llama venv tools image test-abuse test-architectures soak fuzz docs test-deploy demo bench bench-peers bench-engines bench-shapes test test-install test-engines test-engines-long test-fleet test-oldest test-releases test-gpu prove-gpu lint stubs surface

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable '.[transformers,cuda,llama,valkey,s3,encryption,dev]'
	touch $@ $(VENV)/.demo-installed

# Only what the demo needs. It has a stamp of its own, so the other targets still add the rest.
$(VENV)/.demo-installed: pyproject.toml
	@echo "[1/2] Installing torch into $(VENV). With its CUDA libraries, that is a few GB."
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(TORCH)
	@echo "[2/2] Installing tierd and transformers."
	$(BIN)/pip install --editable '.[transformers]'
	touch $@

venv: $(VENV)/.installed

tools:
	scripts/install_tools.sh

demo: $(VENV)/.demo-installed
	$(BIN)/tierd demo

bench: $(VENV)/.installed
	$(BIN)/tierd bench

test: $(VENV)/.installed
	$(BIN)/pytest --quiet --numprocesses 2 -m 'not abuse and not fleet'

# Kills, freezes and damages a busy daemon and its clients, and checks every byte.
soak: $(VENV)/.installed
	$(BIN)/python -m tests.soak --kills $(KILLS) --seed $(SEED)

# Fuzzing, power loss, slow faults and races, and every limit.
test-abuse: $(VENV)/.installed
	$(BIN)/pytest --quiet --numprocesses 2 -m abuse

# Those fuzz tests, with a hundred times the examples.
fuzz: $(VENV)/.installed
	FUZZ_SCALE=100 $(BIN)/pytest --quiet --numprocesses 2 --timeout 0 -m abuse -k test_fuzz_

# Each of transformers' causal architectures, at a tiny size, through PrefixCache. Models this
# small gain nothing from a second thread.
test-architectures: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet tests/client/transformers/architectures

# Earlier releases' clients with this daemon, and this client with their daemons. Needs git history.
test-releases: $(VENV)/.installed
	$(BIN)/pytest --quiet tests/releases/test_*.py

# Several daemons, on real Valkey and S3 servers. Needs the programs of scripts/install_tools.sh.
test-fleet: $(VENV)/.installed
	$(BIN)/pytest --quiet --numprocesses 2 -m fleet

# The real llama-server behind `tierd llama`, on tiny models. Needs scripts/install_tools.sh.
test-llama: $(VENV)/.installed
	$(BIN)/pytest --quiet --numprocesses 2 tests/client/llama

# `tierd llama` beside the plain server. Needs the same, and downloads one small model.
bench-llama: $(VENV)/.installed
	$(BIN)/python -m benchmarks.llama

# Builds the wheel and uses it outside the checkout. Needs scripts/install_tools.sh's grpcurl.
test-install: $(VENV)/.installed
	$(BIN)/pytest --quiet --timeout 900 tests/install/test_*.py

# Builds the image into the folder KEEP_IMAGE, where test-deploy finds it. Needs root.
image: tools
	$(PYTHON) -m tests.deploy.image $(or $(KEEP_IMAGE),$(error set KEEP_IMAGE to a folder))

# Builds the image, and tries it and the chart against real servers. Needs root, and the programs
# of scripts/install_tools.sh.
test-deploy: $(VENV)/.installed
	$(BIN)/pytest --quiet --timeout 600 tests/deploy/test_*.py

.venv-oldest/.installed: pyproject.toml scripts/build_oldest_env.py scripts/build_engine_env.py
	$(PYTHON) scripts/build_oldest_env.py .venv-oldest
	touch $@

# The tests that lean on a dependency, with each one but torch at its lower bound. Needs the
# programs of scripts/install_tools.sh.
OLDEST_TESTS := $(addprefix cli/test_,commands top) \
  $(addprefix client/test_,client daemon_loss keys) \
  $(addprefix client/torch/test_,block_pool paged_cache) client/transformers/test_prefix_cache* \
  policy/test_adaptive replay/test_replay $(addprefix runtime/test_,metrics wrong_server) \
  $(addprefix server/test_,api bad_input call_socket startup tenants tls) \
  settings/test_settings store/test_store_model runtime/test_keyring \
  $(addprefix tiers/disk/test_disk_,format encryption) tiers/peer/test_records \
  $(addprefix tiers/shared/test_,s3 valkey_backend) transfer/test_cuda_windows v1/test_formats
test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/pytest --quiet --numprocesses 2 $(OLDEST_TESTS:%=tests/%.py) \
	  --deselect tests/tiers/shared/test_s3.py::TestDaemons
	.venv-oldest/bin/pytest --quiet --numprocesses 2 tests/client/llama/test_api.py \
	  -k 'not (many_clients or responses or slot)'

.venv-%/.installed: pyproject.toml scripts/build_engine_env.py
	$(PYTHON) scripts/build_engine_env.py $* .venv-$*
	touch $@

# Runs vLLM's suites in the environment $(1), with the cases that the marker expression $(2) picks.
# The engines of `serve` download the model, which those of `shapes` then find offline.
define test_vllm
	$(1)/bin/pytest --quiet --numprocesses 2 tests/engines/test_install.py tests/client/vllm/scheduler
	$(1)/bin/pytest --quiet --timeout 600 tests/client/vllm/serve
	scripts/on_loopback.sh $(1)/bin/pytest --quiet --timeout 600 -m '$(2)' tests/client/vllm/shapes
endef

# Runs the real vLLM and SGLang on the CPU, each in an environment of its own. Needs g++ and the
# OpenSSL headers, for SGLang's hash; the programs of scripts/install_tools.sh; and ip and unshare.
# It downloads one small model.
test-engines: .venv-vllm/.installed .venv-sglang/.installed
	.venv-sglang/bin/pytest --quiet -m 'not long' tests/engines/test_install.py tests/client/sglang
	$(call test_vllm,.venv-vllm,not long)

# The cases that test-engines leaves out, and then all of vLLM's on its newest supported release.
test-engines-long: .venv-vllm/.installed .venv-vllm-newest/.installed .venv-sglang/.installed
	.venv-sglang/bin/pytest --quiet -m long tests/client/sglang
	$(call test_vllm,.venv-vllm-newest,)
	scripts/on_loopback.sh .venv-vllm/bin/pytest --quiet --timeout 600 -m long tests/client/vllm/shapes

bench-engines: .venv-vllm/.installed
	.venv-vllm/bin/python -m benchmarks.engines.on_cpu conversations
	.venv-vllm/bin/python -m benchmarks.engines.on_cpu first_token

# The prefill/decode pair, and reuse across tensor-parallel sizes. Needs the same as test-engines.
bench-shapes: .venv-vllm/.installed
	.venv-vllm/bin/python -c 'from tests.client.vllm.serve.engine import download; download()'
	scripts/on_loopback.sh .venv-vllm/bin/python -m benchmarks.engines.shapes pair
	scripts/on_loopback.sh .venv-vllm/bin/python -m benchmarks.engines.shapes sizes

.venv-mooncake/.installed .venv-lmcache/.installed: .venv-%/.installed: scripts/build_peer_env.py
	$(PYTHON) scripts/build_peer_env.py $* .venv-$*
	touch $@

# Runs tierd, Mooncake Store and LMCache in turns. Needs micromamba, ip, and unshare with user
# namespaces.
bench-peers: $(VENV)/.installed .venv-mooncake/.installed .venv-lmcache/.installed
	$(BIN)/python -m benchmarks.peers

# Installs nothing, so that it runs with no network. PYTHON needs a CUDA build of torch,
# transformers, cuda-bindings, pytest, pytest-timeout and tierd's dependencies.
test-gpu:
	PYTHONPATH=$(CURDIR):$(CURDIR)/clients:$$PYTHONPATH $(PYTHON) -m pytest --quiet tests/gpu/test_*.py

# The GPU tests, benchmark and demo within 8 minutes, with their results in OUT. PYTHON needs the
# same as for test-gpu.
prove-gpu:
	$(PYTHON) scripts/prove_gpu.py $(OUT)

lint: $(VENV)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: $(VENV)/.installed
	$(BIN)/python scripts/write_references.py
	$(BIN)/python scripts/draw_chart.py > docs/images/performance.svg

stubs: $(VENV)/.installed
	$(BIN)/python -m grpc_tools.protoc -Iproto --python_out=. --pyi_out=. proto/tierd/v1/*.proto
	$(BIN)/python -m tests.support.api

# Adds new public names, flags, settings and metrics to the samples, so that the tests guard them.
# The adapters' are added if their environments are built.
surface: $(VENV)/.installed
	$(BIN)/python -m tests.support.surface
	for engine in $(patsubst .venv-%/.installed,%,$(wildcard .venv-vllm/.installed .venv-sglang/.installed)); \
	  do .venv-$$engine/bin/python -m tests.support.surface $$engine || exit; done
