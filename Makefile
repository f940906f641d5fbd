PYTHON ?= python3
TOOLS := .cache/tools
SERVERS := .cache/servers
VENV := .venv
MODELS := .venv-models
PEER := .venv-peer
UV := $(TOOLS)/bin/uv
# Every extra but `local`, whose PyTorch only $(MODELS) needs.
EXTRAS := align,aws,cli,otel,parquet,postgres,vertex
INSTALL := $(UV) pip install -q -c constraints.txt --python

export AWS_EC2_METADATA_DISABLED := true
export HF_HUB_DISABLE_TELEMETRY := 1
export PIP_DISABLE_PIP_VERSION_CHECK := 1
# uv does not precompile, so without cached bytecode every process would compile its imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test coverage lint format docs demo test-integration test-package test-frameworks soak bench upgrade clean

test: $(VENV)/ready
	$(VENV)/bin/pytest -q -n auto --maxprocesses 4

coverage: $(VENV)/ready
	$(VENV)/bin/pytest -q -n auto --maxprocesses 4 --cov

lint: $(VENV)/ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

format: $(VENV)/ready
	$(VENV)/bin/ruff check --fix .
	$(VENV)/bin/ruff format .

docs: $(VENV)/ready
	$(INSTALL) $(VENV) --group docs
	PATH="$(abspath $(VENV))/bin:$$PATH" zensical build --strict
	@echo "Open build/site/index.html"

demo: $(MODELS)/ready
	@$(MODELS)/bin/python examples/demo/demo.py
	@echo
	$(MODELS)/bin/ldai eval examples/demo/replies.csv --flags examples/demo/flags.json \
		--judge groundedness --label grounded --html build/report.html
	@echo "Open build/report.html"

test-integration: $(MODELS)/integration-ready $(SERVERS)/ready
	PATH="$(abspath $(SERVERS))/gecko/bin:$$PATH" $(MODELS)/bin/pytest -q -o addopts=-ra --timeout 900 tests/integration

test-package: $(VENV)/ready
	PATH="$(abspath $(TOOLS))/bin:$$PATH" $(VENV)/bin/python -m tests.check_package

# These frameworks pin conflicting versions, so they get a separate, unconstrained environment.
test-frameworks: | $(UV)
	$(UV) venv -q --allow-existing .venv-frameworks
	$(UV) pip install -q --python .venv-frameworks -e '.[cli]' pytest pytest-timeout hypothesis trustme \
		anthropic google-genai langchain-core pydantic-ai-slim \
		openai-agents autogen-agentchat google-adk llama-index-core 'deepeval>=3'
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv-frameworks/bin/pytest -q -p timeout tests/messages/test_frameworks.py

soak: $(VENV)/ready
	LDAI_SOAK_EVALUATIONS=100000 $(VENV)/bin/pytest -q -s --timeout 1800 tests/test_soak.py

bench: $(VENV)/ready $(PEER)/ready
	$(INSTALL) $(VENV) --group bench
	$(VENV)/bin/python benchmarks/run.py $(PEER)/bin/python $(CASES)

upgrade: | $(UV)
	$(UV) pip compile -q pyproject.toml --all-extras --group integration --group docs --universal \
		--python-version 3.15 --upgrade --no-header --no-annotate -o constraints.txt

clean:
	rm -rf $(VENV) $(MODELS) $(PEER) .venv-frameworks .cache build

$(UV):
	$(PYTHON) -m venv $(TOOLS)
	$(TOOLS)/bin/pip install -q 'uv==0.14.*'

# uv finds or downloads the Python version in .python-version.
$(VENV)/ready: pyproject.toml constraints.txt | $(UV)
	$(UV) venv -q --allow-existing $(VENV)
	$(INSTALL) $(VENV) -e '.[$(EXTRAS)]' --group dev
	@touch $@

$(MODELS)/ready: pyproject.toml constraints.txt | $(UV)
	@echo "Installing PyTorch. The README states the download size."
	$(UV) venv -q --allow-existing $(MODELS)
	$(INSTALL) $(MODELS) -e '.[local,cli]'
	@touch $@

$(MODELS)/integration-ready: $(MODELS)/ready
	$(INSTALL) $(MODELS) -e '.[local,$(EXTRAS)]' --group integration
	@touch $@

# LiteLLM pins its own dependencies, so it gets a separate environment.
$(SERVERS)/ready: | $(MODELS)/integration-ready
	micromamba create -q -y -p $(abspath $(SERVERS))/llama -c conda-forge 'llama.cpp=*=cpu*'
	micromamba create -q -y -p $(abspath $(SERVERS))/gecko -c conda-forge geckodriver
	$(MODELS)/bin/python tests/integration/to_gguf.py HuggingFaceTB/SmolLM2-135M-Instruct $(SERVERS)/smol.gguf
	$(UV) venv -q --allow-existing $(SERVERS)/litellm
	$(UV) pip install -q --python $(SERVERS)/litellm 'litellm[proxy]==1.116.*'
	@touch $@

# The official SDK also imports as `ldai`, so the peers get a separate environment.
$(PEER)/ready: | $(UV)
	$(UV) venv -q --allow-existing $(PEER)
	$(UV) pip install -q --compile-bytecode --python $(PEER) launchdarkly-server-sdk-ai==1.2.0 \
		launchdarkly-server-sdk-ai-openai==0.7.0 'pydantic-evals==2.85.*' 'pydantic-ai-slim[openai]==2.85.*'
	@touch $@
