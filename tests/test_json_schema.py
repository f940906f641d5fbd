import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from ldai import RunError
from ldai._json_schema import find_schema_violation

BACKTRACKING_PATTERN, BACKTRACKING_INPUT = r"^(a|aa)+\1$", "a" * 80 + "!"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
BY_PATTERN = {"patternProperties": {BACKTRACKING_PATTERN: {}}}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": BACKTRACKING_PATTERN}, BACKTRACKING_INPUT),
        ({"propertyNames": {"pattern": BACKTRACKING_PATTERN}}, {BACKTRACKING_INPUT: 1}),
        ({"properties": {"enum": {"pattern": BACKTRACKING_PATTERN}}}, {"enum": BACKTRACKING_INPUT}),
        ({"additionalProperties": False, **BY_PATTERN}, {BACKTRACKING_INPUT: 1}),
        ({"unevaluatedProperties": False, "allOf": [BY_PATTERN]}, {BACKTRACKING_INPUT: 1}),
        (
            {"$schema": DRAFT_7, "pattern": BACKTRACKING_PATTERN, "items": {"$ref": "#"}},
            [BACKTRACKING_INPUT],
        ),
    ],
)
def test_a_pattern_that_backtracks_times_out(schema, value):
    with pytest.raises(RunError, match="backtracking limit") as raised:
        find_schema_violation(schema, value)
    assert raised.value.cause == "timeout"


@pytest.mark.parametrize("pattern", ["(", "((a{1000}){1000}){1000}"])
def test_a_malformed_or_huge_pattern_is_a_config_failure(pattern):
    with pytest.raises(RunError, match="invalid JSON Schema") as raised:
        find_schema_violation({"pattern": pattern}, "a")
    assert raised.value.cause == "config"


def test_violation_names_the_path_and_the_pattern():
    schema = {"patternProperties": {"^x-": {"items": {"pattern": "^a"}}}}
    assert find_schema_violation(schema, {"x-1": ["b"]}) == '$.x-1[0]: "b" does not match "^a"'


def test_pattern_without_backreferences_needs_no_backtracking():
    assert "does not match" in find_schema_violation({"pattern": "^(a|aa)+$"}, BACKTRACKING_INPUT)


def test_word_characters_include_other_scripts():
    assert find_schema_violation({"pattern": r"^\w+\Z"}, "Zoë") is None


@pytest.mark.parametrize("reference", ["file", "url"])
def test_reference_is_never_fetched(reference, tmp_path, vendor):
    (tmp_path / "schema.json").write_text("{}")
    uri = (tmp_path / "schema.json").as_uri() if reference == "file" else vendor.url
    with pytest.raises(RunError) as raised:
        find_schema_violation({"$ref": uri}, 1)
    assert (raised.value.cause, vendor.requests) == ("config", [])


@pytest.mark.parametrize("union", ["anyOf", "oneOf"])
def test_deep_recursive_union_is_validated(union):
    """Each level multiplied the time by four, so these 40 levels would never finish."""
    operand = {"$ref": "#/$defs/expression"}
    branches = [
        {"type": "object", "properties": {"a": operand, "b": operand, "op": {"pattern": operator}}}
        for operator in ("add", "sub", "mul", "div")
    ]
    schema = {"$defs": {"expression": {union: [*branches, {"type": "number"}]}}, **operand}
    valid, invalid = 1, "one"
    for _ in range(40):
        valid, invalid = ({"a": inner, "b": 2, "op": "div"} for inner in (valid, invalid))
    assert find_schema_violation(schema, valid) is None
    assert find_schema_violation(schema, invalid).startswith("$: the value does not match")


names = st.sampled_from(["a", "ab", "b.", "", "pattern", "const"])
patterns = st.sampled_from(["^a", "b", r"\.$", "^$", "a|b", "z"])
values = st.recursive(names | st.integers(0, 1), lambda v: st.dictionaries(names, v), max_leaves=6)
schemas = st.recursive(
    st.booleans() | st.builds(dict, pattern=patterns) | st.builds(dict, const=values),
    lambda schema: st.fixed_dictionaries(
        {},
        optional={
            "properties": st.dictionaries(names, schema, max_size=2),
            "patternProperties": st.dictionaries(patterns, schema, max_size=3),
            "additionalProperties": schema,
            "unevaluatedProperties": schema,
            "propertyNames": schema,
        },
    ),
    max_leaves=6,
)


@given(schemas, values)
def test_validation_agrees_with_the_jsonschema_package(schema, value):
    schema = {"allOf": [schema]}
    assert (find_schema_violation(schema, value) is None) == Draft202012Validator(schema).is_valid(
        value
    )
