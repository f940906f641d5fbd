import dataclasses
import datetime
import json
import types

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ldclient import Context

from ldai.testing import completion_flag
from tests.support.helpers import get_public_data_path
from tests.support.strategies import chunks


@pytest.fixture
def render(kit):
    def render(template, variables=None, context=kit.context):
        kit.set_flag("t", completion_flag(template))
        config = kit.ai.completion_config("t", context, variables=variables)
        return config.fallback_reason or config.messages[0].content

    return render


@pytest.mark.parametrize(
    "module", ["comments", "delimiters", "interpolation", "inverted", "partials", "sections"]
)
def test_the_mustache_specification(render, module):
    cases = json.loads(get_public_data_path(f"mustache-spec/{module}.json").read_text())["tests"]
    for case in cases:
        template, data, expected = case["template"], case["data"], case["expected"]
        if not isinstance(data, dict):  # Variables are a mapping, so a section stands for the root.
            template = (
                template.replace("#.", "#root").replace("/.", "/root").replace(".}}", "root}}")
            )
            data = {"root": data}
        if case.get("partials"):
            rendered = render(template, data)
            assert not any(text and text in rendered for text in case["partials"].values())
        elif "HTML Escaping" in case["name"]:
            assert '& " < >' in render(template, data) or '(&)(")(<)(>)' in render(template, data)
        else:
            assert render(template, data) == expected, case["name"]


@dataclasses.dataclass
class Order:
    id: int
    _secret: str = "hidden"

    def cancel(self):
        raise AssertionError("a template called a method")


class User(pydantic.BaseModel):
    name: str
    password: pydantic.SecretStr


@pytest.mark.parametrize(
    ("template", "value", "expected"),
    [
        ("{{x}}", "<a & 'b'>", "<a & 'b'>"),
        ("{{x}}", "{{y}}", "{{y}}"),
        ("[{{x}}{{missing}}{{x.y}}]", None, "[]"),
        ("{{x}}", 0, "0"),
        ("{{x}}", False, "false"),
        ("{{x}}", {"é": [1.5, None, (True,)]}, '{"é":[1.5,null,[true]]}'),
        ("{{x}}", datetime.date(2020, 1, 2), "2020-01-02"),
        ("{{x.1}}{{x.2}}", ("a", "b"), "b"),
        ("{{#x}}{{id}},{{/x}}", [Order(1), Order(2)], "1,2,"),
        ("{{x}}{{x.cancel}}{{x._secret}}{{x.__class__}}", Order(1), '{"id":1}'),
        ("{{x.name}} {{x.password}}{{x.model_dump}}", User(name="a", password="p"), "a **********"),
        ("{{x.upper}}{{x.0}}{{#x}}{{title}}{{/x}}", "text", ""),
        ("{{x.items}}{{x.a}}", types.MappingProxyType({"a": 1}), "1"),
        ("{{x}}{{x.key}}", types.SimpleNamespace(key="secret"), ""),
        ("{{x}}", print, ""),
        ("a{{> pyproject.toml}}b", None, "ab"),
    ],
)
def test_values(render, template, value, expected):
    assert render(template, {"x": value, "y": "again"}) == expected


def test_the_context_shows_private_attributes_only_by_name(render):
    user = (
        Context.builder("u")
        .set("email", "a@example.com")
        .set("address", {"city": "Oslo", "street": "Main"})
        .private("email", "/address/street")
        .build()
    )
    forged = {"ldctx": {"key": "forged"}}
    assert render("{{ldctx.key}} {{ldContext.email}}", forged, user) == "u a@example.com"
    assert render("{{ldctx}}{{ldctx._meta}}", None, user) == '{"kind":"user","key":"u"}'
    assert render("{{ldctx.address.street}}", None, user) == "Main"
    assert "Main" not in render("{{ldctx.address}}", None, user)
    multi = Context.create_multi(user, Context.builder("o").kind("org").name("Acme").build())
    assert (
        render("{{ldctx.kind}} {{ldctx.key}} {{ldctx.org.name}}", None, multi)
        == "multi org:o:user:u Acme"
    )
    assert render("{{#ldctx.user}}{{.}}{{/ldctx.user}}", None, multi) == '{"kind":"user","key":"u"}'


def test_a_circular_variable_serves_the_default(render):
    circular = []
    circular.append(circular)
    assert render("{{x}}", {"x": circular}).startswith("bad template: a variable could not be read")


@given(
    chunks(
        "{{",
        "}}",
        "{{#a}}",
        "{{/a}}",
        "{{^a}}",
        "{{.}}",
        "{{=",
        "=}}",
        "| |",
        "{",
        "\n",
        "a.0",
        "/",
    )
)
def test_any_template_renders_or_falls_back(render, template):
    rendered = render(template, {"a": [{"a": 1}, "b"]})
    if "{{" not in template:
        assert rendered == template
    elif not rendered.startswith("bad template: "):
        assert rendered.startswith(template.partition("{{")[0].rpartition("\n")[0])


def _in_section(opening, times):
    return lambda inner: (
        f"[{{{{{opening}}}}}{inner[0]}{{{{/{opening[1:]}}}}}]",
        f"[{inner[1] * times}]",
    )


# Pairs of a template and what it must render as.
_KNOWN_TEMPLATES = st.recursive(
    st.sampled_from([("x <", "x <"), ("{{v}}", "<&>"), ("{{{v}}}", "<&>"), ("({{gone}})", "()")]),
    lambda inner: st.one_of(
        st.tuples(inner, inner).map(
            lambda pair: (pair[0][0] + pair[1][0], pair[0][1] + pair[1][1])
        ),
        *(
            inner.map(_in_section(opening, times))
            for opening, times in {"#two": 2, "#none": 0, "^two": 0, "^none": 1, "^gone": 1}.items()
        ),
    ),
    max_leaves=8,
)


@given(_KNOWN_TEMPLATES)
def test_tags_sections_and_inverted_sections_render_as_they_should(render, known):
    template, text = known
    assert render(template, {"v": "<&>", "two": [1, 2], "none": []}) == text
