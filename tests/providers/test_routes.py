import json

import botocore.auth
import botocore.awsrequest
import botocore.credentials
import botocore.session
import pytest
import trustme
from aiohttp import web

from ldai import JudgeOverride, RouteError
from ldai.providers import Providers, Route
from ldai.testing import Kit, completion_flag, judge_flag
from tests.support.server import LoopbackServer
from tests.support.vendor import KEY, FakeVendor, reply_with_error
from tests.support.vendor_replies import FakeResponse


def evaluate(flag, providers=None, override=None):
    with Kit({"j": flag}, runner_factory=providers or Providers()) as kit:
        result = kit.ai.create_judge("j", kit.context, override=override).evaluate("q", "a")
        return result, kit.events[-1].data


@pytest.fixture
def setenv(monkeypatch):
    return lambda **values: [monkeypatch.setenv(*pair) for pair in values.items()]


@pytest.mark.parametrize(
    ("provider", "url_variable", "key_variable", "path", "header"),
    [
        ("OpenAI", "OPENAI_BASE_URL", "OPENAI_API_KEY", "/responses", "authorization"),
        ("Anthropic", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "/v1/messages", "x-api-key"),
        (
            "anthropic",
            "ANTHROPIC_BASE_URL",
            "ANTHROPIC_AUTH_TOKEN",
            "/v1/messages",
            "authorization",
        ),
        (
            "Bedrock:Anthropic",
            "AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
            "AWS_BEARER_TOKEN_BEDROCK",
            "/model/test-model/converse",
            "authorization",
        ),
        (
            "Azure",
            "AZURE_OPENAI_ENDPOINT",
            "AZURE_OPENAI_API_KEY",
            "/openai/v1/chat/completions",
            "api-key",
        ),
        ("Google", "GEMINI_BASE_URL", "GEMINI_API_KEY", "/chat/completions", "authorization"),
        (
            "OpenRouter",
            "OPENROUTER_BASE_URL",
            "OPENROUTER_API_KEY",
            "/chat/completions",
            "authorization",
        ),
        (
            "LiteLLM",
            "LITELLM_BASE_URL",
            "LITELLM_AUTH_TOKEN",
            "/v1/chat/completions",
            "authorization",
        ),
        (
            "Azure",
            "AZURE_OPENAI_ENDPOINT",
            "AZURE_OPENAI_AD_TOKEN",
            "/openai/v1/chat/completions",
            "authorization",
        ),
        ("Groq", "GROQ_BASE_URL", "GROQ_API_KEY", "/openai/v1/chat/completions", "authorization"),
        (
            "Mistral AI",
            "MISTRAL_BASE_URL",
            "MISTRAL_API_KEY",
            "/v1/chat/completions",
            "authorization",
        ),
        ("Ollama", "OLLAMA_BASE_URL", "OLLAMA_API_KEY", "/v1/chat/completions", "authorization"),
        ("vLLM", "VLLM_BASE_URL", "VLLM_API_KEY", "/v1/chat/completions", "authorization"),
    ],
)
def test_built_in_routes(vendor, setenv, provider, url_variable, key_variable, path, header):
    setenv(**{url_variable: f"{vendor.url}/", key_variable: f"{KEY}\n"})
    result, event = evaluate(judge_flag(provider=provider))
    assert (result.score, event["providerName"]) == (0.75, provider)
    assert vendor.requests[0].path == path
    assert vendor.requests[0].headers[header].endswith(KEY)


@pytest.mark.parametrize(
    ("flag", "expected_text"),
    [
        (judge_flag(provider="Anthropic"), "ANTHROPIC_API_KEY"),
        (judge_flag(provider="Bedrock"), "AWS_REGION"),
        (judge_flag(provider="Cohere"), "no route 'Cohere'"),
        (judge_flag(provider="http://127.0.0.1:1"), "no route"),
        (judge_flag(provider="ollama"), "does not allow"),
        (judge_flag(provider="local", model="someone/else"), "local_models"),
        (judge_flag(provider=None), "names no provider"),
        (judge_flag(provider="openai", model=None), "names no model"),
    ],
)
def test_invalid_flag_is_config_failure_without_request(vendor, setenv, flag, expected_text):
    setenv(OPENAI_BASE_URL=vendor.url, OPENAI_API_KEY=KEY)
    result, _ = evaluate(flag, Providers(allow=["openai", "anthropic", "bedrock", "local"]))
    assert result.error_kind == "config" and expected_text in result.error_message
    assert vendor.requests == []


def test_route_named_in_code_or_the_environment_raises(setenv):
    with pytest.raises(RouteError, match="OPENAI_API_KEY"):
        Providers(route="openai")
    with pytest.raises(RouteError, match="no route 'opnai'"):
        Providers(allow=["opnai"])
    with pytest.raises(RouteError, match="GOOGLE_API_KEY"):
        evaluate(judge_flag(), override=JudgeOverride(route="gemini"))
    setenv(LDAI_JUDGE_ROUTE="bedrock", AWS_REGION="us-east-1")
    with pytest.raises(ValueError, match="AWS_BEARER_TOKEN_BEDROCK"):
        evaluate(judge_flag())


def test_events_report_actual_route_and_model(vendor):
    routes = {"gateway": vendor.route("chat"), "claude": vendor.route("anthropic")}
    override = JudgeOverride("other-model", "claude")
    _, event = evaluate(judge_flag(), Providers(routes=routes, allow=[]), override)
    assert (event["modelName"], event["providerName"]) == ("other-model", "claude")
    _, event = evaluate(judge_flag(), Providers(routes=routes, route="gateway"), override)
    assert event["providerName"] == "gateway"
    assert [(s.format, s.body["model"]) for s in vendor.requests] == [
        ("anthropic", "other-model"),
        ("chat", "other-model"),
    ]


@pytest.mark.parametrize(
    ("name", "region", "path"),
    [
        ("anthropic.claude-v1:0", "us", "us.anthropic.claude-v1%3A0"),
        ("eu.anthropic.claude", "us", "eu.anthropic.claude"),
        ("arn:aws:x/../y?z#", "us", "arn%3Aaws%3Ax%2F..%2Fy%3Fz%23"),
        ("..", None, None),
        ("m", "example.com/", None),
    ],
)
def test_bedrock_model_ids(vendor, name, region, path):
    flag = {**judge_flag(), "model": {"name": name, "region": region}}
    result, _ = evaluate(flag, Providers(routes={"test": vendor.route("converse")}))
    assert result.error_kind == (None if path else "config")
    assert [received.path for received in vendor.requests] == (
        [f"/model/{path}/converse"] if path else []
    )


def test_bedrock_with_sigv4(vendor, setenv):
    setenv(AWS_ENDPOINT_URL=vendor.url, AWS_REGION="us-east-1")
    assert evaluate(judge_flag(provider="Bedrock"))[0].error_kind == "config"
    setenv(AWS_ACCESS_KEY_ID="AKID", AWS_SECRET_ACCESS_KEY="SK", AWS_SESSION_TOKEN="session-token")
    assert evaluate(judge_flag(provider="Bedrock", model="a/b:0"))[0].score == 0.75

    [received] = vendor.requests
    signed = received.headers["authorization"].split("SignedHeaders=")[1].split(",")[0].split(";")
    request = botocore.awsrequest.AWSRequest(
        "POST",
        vendor.url + received.path,
        {name: received.headers[name] for name in signed},
        received.raw,
    )
    request.context["timestamp"] = received.headers["x-amz-date"]
    auth = botocore.auth.SigV4Auth(
        botocore.credentials.Credentials("AKID", "SK"), "bedrock", "us-east-1"
    )
    canonical = auth.canonical_request(request)
    assert "/model/a%252Fb%253A0/converse" in canonical and "x-amz-security-token" in signed
    signature = auth.signature(auth.string_to_sign(request, canonical), request)
    assert received.headers["authorization"].endswith(f"Signature={signature}")


def test_route_secrets_are_redacted(vendor):
    url = f"{vendor.url}/v1?key=query-SECRET"
    route = Route("chat", url, lambda: "fresh-SECRET", {"X-Team": "header-SECRET"})
    vendor.default = reply_with_error("query-SECRET fresh-SECRET header-SECRET", 401)
    providers = Providers(routes={"Test": route})
    result, _ = evaluate(judge_flag(), providers)
    [received] = vendor.requests
    assert received.path == "/v1/chat/completions?key=query-SECRET"
    assert (received.headers["authorization"], received.headers["x-team"]) == (
        "Bearer fresh-SECRET",
        "header-SECRET",
    )
    assert "SECRET" not in f"{result} {route!r} {providers!r}"


@pytest.mark.parametrize(
    "arguments",
    [
        ("grpc", "http://127.0.0.1"),
        ("chat", "127.0.0.1:80/SECRET"),
        ("chat", "http://user:SECRET@127.0.0.1"),
        ("chat", "http://127.0.0.1", "SECRET\r\nx-injected: 1"),
    ],
)
def test_invalid_route_error_has_no_secret(arguments):
    with pytest.raises(RouteError) as caught:
        Route(*arguments)
    assert "SECRET" not in str(caught.value)


def test_built_in_route_can_be_changed(vendor, setenv):
    setenv(**vendor.env())
    routes = {"openai": Route.from_env("openai", format="chat", structured_output="prompt")}
    assert evaluate(judge_flag(provider="OpenAI"), Providers(routes=routes))[0].success
    assert (vendor.requests[0].format, vendor.requests[0].output_mode) == ("chat", "prompt")


@pytest.mark.parametrize("override", [None, JudgeOverride(route="anthropic")])
def test_defer_credentials_postpones_route_error(override, vendor, setenv):
    providers = Providers(defer_credentials=True)
    providers.check_credentials()
    with Kit({"j": judge_flag(provider="anthropic")}, runner_factory=providers) as kit:
        judge = kit.ai.create_judge("j", kit.context, override=override)
        assert judge.runner.served_by == ("test-model", "anthropic")
        assert "ANTHROPIC_API_KEY" in judge.evaluate("q", "a").error_message
    with pytest.raises(RouteError, match="ANTHROPIC_API_KEY"):
        providers.check_credentials()
    setenv(**vendor.env())
    providers.check_credentials()


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        (judge_flag(provider="ollama"), []),
        (judge_flag(provider="openai", parameters={"seed": 1}), ["OPENAI_API_KEY", "'seed'"]),
        (judge_flag(provider="bedrock"), ["AWS_ACCESS_KEY_ID"]),
        (judge_flag(provider="Cohere"), ["no route"]),
        (judge_flag(" ", provider="ollama"), ["no rubric"]),
    ],
)
def test_problems_returns_messages_without_logging(flag, expected, setenv, caplog):
    setenv(AWS_REGION="us-east-1")
    with Kit({"j": flag}) as kit:
        config = kit.ai.judge_config("j", kit.context)
    caplog.clear()
    problems = Providers().problems(config)
    assert all(part in problem for part, problem in zip(expected, problems, strict=True))
    assert not caplog.records


def test_aws_profile_region_is_used(tmp_path, setenv):
    (tmp_path / "config").write_text("[profile work]\nregion = eu-west-3\n")
    setenv(AWS_CONFIG_FILE=str(tmp_path / "config"), AWS_PROFILE="work")
    assert Route.from_env("bedrock").aws_region == "eu-west-3"


class TokenServer(LoopbackServer):
    """Google's OAuth endpoint."""

    requests = 0
    status = 200

    async def handle(self, request):
        self.requests += 1
        return web.json_response({"access_token": KEY, "expires_in": 3600}, status=self.status)


@pytest.fixture
def google(vendor, tmp_path, setenv):
    with TokenServer() as server:
        account = {
            "type": "service_account",
            "project_id": "shop",
            "client_email": "judge@example.com",
            "private_key": trustme.CA(key_type=trustme.KeyType.RSA)
            .private_key_pem.bytes()
            .decode(),
            "token_uri": server.url,
        }
        (tmp_path / "account.json").write_text(json.dumps(account))
        setenv(
            GOOGLE_APPLICATION_CREDENTIALS=str(tmp_path / "account.json"),
            GOOGLE_CLOUD_PROJECT="shop",
            GOOGLE_CLOUD_QUOTA_PROJECT="billing",
            VERTEX_BASE_URL=vendor.url,
        )
        yield server


def test_gemini_and_claude_on_vertex(google, vendor):
    providers, claude = Providers(), "claude-opus-4-5@20251101"
    for model in ("gemini-3-flash", claude):
        assert evaluate(judge_flag(provider="Vertex AI", model=model), providers)[0].score == 0.75
    vendor.default = FakeResponse("Hello there")
    flag = completion_flag(provider="vertex", model="claude/../x")
    with Kit({"bot": flag}, runner_factory=providers) as kit:
        assert "".join(kit.ai.create_model("bot", kit.context).stream("Hi")) == "Hello there"

    assert [s.path.removeprefix("/v1/projects/shop/locations/global") for s in vendor.requests] == [
        "/endpoints/openapi/chat/completions",
        f"/publishers/anthropic/models/{claude}:rawPredict",
        "/publishers/anthropic/models/claude%2F..%2Fx:streamRawPredict",
    ]
    assert vendor.requests[0].body["model"] == "google/gemini-3-flash"
    assert {
        (s.headers["authorization"], s.headers["x-goog-user-project"]) for s in vendor.requests
    } == {(f"Bearer {KEY}", "billing")}
    assert google.requests == 1


def test_vertex_reports_invalid_credentials(google, tmp_path):
    google.status = 400
    assert evaluate(judge_flag(provider="vertex"))[0].error_cause == "auth"
    (tmp_path / "account.json").write_text("{")
    assert "GOOGLE_APPLICATION_CRED" in evaluate(judge_flag(provider="vertex"))[0].error_message


@pytest.mark.parametrize(
    ("location", "host"),
    [
        ("global", "aiplatform.googleapis.com"),
        ("eu", "aiplatform.eu.rep.googleapis.com"),
        ("us-east5", "us-east5-aiplatform.googleapis.com"),
    ],
)
def test_vertex_hosts(setenv, location, host):
    setenv(ANTHROPIC_VERTEX_PROJECT_ID="shop", GOOGLE_CLOUD_LOCATION=location)
    expected = f"https://{host}/v1/projects/shop/locations/{location}"
    assert Route.from_env("vertex").base_url == expected


def test_extra_body_is_merged_in_and_changes_the_fingerprint():
    def fingerprint(**options):
        with Kit({"j": judge_flag()}) as kit:
            providers = Providers(routes={"test": server.route("responses", **options)})
            judge = kit.ai.create_judge("j", kit.context, runner=providers)
            assert judge.evaluate("q", "a").success
            return judge.runner.fingerprint()

    with FakeVendor() as server:
        assert fingerprint() == "ldai.providers"
        fingerprints = {fingerprint(extra_body={"text": {"verbosity": v}}) for v in ("low", "high")}
    assert len(fingerprints | {"ldai.providers"}) == 3
    assert server.requests[-1].body["text"].keys() == {"format", "verbosity"}


@pytest.mark.parametrize("extra_body", [{"messages": []}, {"a": object()}, ["a"], None])
def test_invalid_extra_body_raises_route_error(extra_body):
    with pytest.raises(RouteError, match="extra_body"):
        Route("chat", "http://127.0.0.1", extra_body=extra_body)


@pytest.mark.parametrize(
    "encoded_key", ["ab%2Bcd%2FSECRET%3D", "ab%2bcd/SECRET=", "ab+cd\\/SECRET="]
)
def test_key_in_url_is_redacted_in_any_encoding(vendor, encoded_key):
    vendor.default = reply_with_error(f"Cannot POST /v1?key={encoded_key}")
    route = Route("chat", f"{vendor.url}/v1?key=ab%2Bcd%2FSECRET%3D")
    result, _ = evaluate(judge_flag(), Providers(routes={"test": route}))
    assert result.error_message.endswith("key=[redacted]")


def test_key_in_extra_body_is_redacted(vendor):
    vendor.default = reply_with_error("Incorrect API key provided: sk-body-SECRET", 401)
    route = vendor.route("chat", extra_body={"prompt_cache_key": "sk-body-SECRET"})
    assert (
        "SECRET" not in evaluate(judge_flag(), Providers(routes={"test": route}))[0].error_message
    )


def test_bedrock_domain_matches_each_aws_partition(setenv):
    session = botocore.session.get_session()
    for partition in session.get_data("partitions")["partitions"]:
        region = next(name for name in partition["regions"] if not name.endswith("global"))
        setenv(AWS_REGION=region)
        expected = f"https://bedrock-runtime.{region}.{partition['outputs']['dnsSuffix']}"
        assert Route.from_env("bedrock").base_url == expected
