import asyncio
import contextlib
import os
import re
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from ldai.providers import Providers
from ldai.testing import AsyncScriptedRunner, Kit, ScriptedRunner, judge_flag
from tests.support.command import ldai  # noqa: F401
from tests.support.launchdarkly import FakeLaunchDarkly
from tests.support.vendor import FORMATS, FakeVendor

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("LDAI_FUZZ_EXAMPLES", "150")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
if "LDAI_FUZZ_EXAMPLES" not in os.environ:
    # Hypothesis draws literals from the project's loaded modules, so its examples would depend on
    # which tests a worker ran earlier. It has no setting for this.
    mock.patch(
        "hypothesis.internal.conjecture.providers.is_local_module_file", lambda _: False
    ).start()

# A developer's own keys must never send a test to a real vendor.
_EXTERNAL_SETTING = re.compile(
    r"(OPENAI|AZURE|ANTHROPIC|AWS|GOOGLE|GEMINI|OPENROUTER|OLLAMA|VLLM|LITELLM|LDAI_JUDGE"
    r"|LAUNCHDARKLY|OTEL|GROQ|MISTRAL|VERTEX|CLOUD_ML)_|LDAI_CACHE|LDAI_REPLAY"
)
for _name in filter(_EXTERNAL_SETTING.match, list(os.environ)):
    del os.environ[_name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_CONFIG_FILE=os.devnull,
    HF_HUB_DISABLE_TELEMETRY="1",
    LANGSMITH_TRACING="false",
    no_proxy="127.0.0.1,localhost",
)


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum("public data set missing" in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(
            f"{count} tests were skipped because they need public data sets; see CONTRIBUTING.md."
        )


@pytest.fixture(scope="session", autouse=True)
def isolate_cache_directory(tmp_path_factory):
    """Keep the price cache out of the home directory. Models stay in theirs."""
    home_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    os.environ.setdefault("HF_HOME", str(Path(home_cache, "huggingface")))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def kit():
    with Kit({"accuracy": judge_flag()}) as kit:
        yield kit


@pytest.fixture(params=["sync", "async"])
def call(request):
    """call(judge.evaluate, ...) runs that method, or its _async async_method."""

    def call(method, *args, **kwargs):
        if request.param == "sync":
            return method(*args, **kwargs)
        async_method = getattr(method.__self__, f"{method.__name__}_async")
        return asyncio.run(async_method(*args, **kwargs))

    call.is_async = request.param == "async"
    return call


@pytest.fixture(params=[ScriptedRunner, AsyncScriptedRunner], ids=["sync-runner", "async-runner"])
def scripted(request):
    return request.param


@pytest.fixture
def make_judge(kit):
    def make_judge(runner, key="accuracy", **options):
        if key != "accuracy":
            kit.set_flag(key, judge_flag(metric_key=f"$ld:ai:judge:{key}"))
        return kit.ai.create_judge(key, kit.context, runner=runner, **options)

    return make_judge


@pytest.fixture
def launchdarkly():
    with FakeLaunchDarkly() as server:
        yield server


@pytest.fixture
def vendor():
    with FakeVendor() as server:
        yield server
    assert server.violations == []


@pytest.fixture(params=FORMATS)
def format(request):
    return request.param


@pytest.fixture
def make_routed_kit(vendor):
    """routed(format) is a kit whose flags' provider, "test", is the fake vendor."""
    with contextlib.ExitStack() as stack:

        def make_routed_kit(format, flags=None, route=None, **options):
            providers = Providers(routes={"test": vendor.route(format, **route or {})}, **options)
            flags = {"accuracy": judge_flag(), **(flags or {})}
            return stack.enter_context(Kit(flags, runner_factory=providers))

        yield make_routed_kit
