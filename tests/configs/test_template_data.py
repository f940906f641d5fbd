import pytest
from ldclient import Config, Context

from ldai._configs.template import Template
from ldai._template_data import PrivateAttributes

PROFILE = {"city": "Oslo", "ssn": "123", "bank": {"name": "B", "a/c": "456"}, "pin": "789"}
USER = Context.builder("u").set("profile", PROFILE).private("/profile/pin").build()
MULTI = Context.create_multi(USER, Context.create("o", "org"))


@pytest.mark.parametrize(
    ("config", "whole"),
    [
        (Config("k"), '{"city":"Oslo","ssn":"123","bank":{"name":"B","a/c":"456"}}'),
        (
            Config("k", private_attributes=["/profile/ssn", "/profile/bank/a~1c", "city"]),
            '{"city":"Oslo","bank":{"name":"B"}}',
        ),
        (Config("k", all_attributes_private=True), "{}"),
        (None, "{}"),
    ],
)
def test_a_private_member_prints_only_where_it_is_named(config, whole):
    def render(source, context=USER):
        return Template(source).render({}, PrivateAttributes(config).view(context))

    assert render("{{ldctx.profile}}") == whole
    assert render("{{#ldctx.profile}}{{.}} {{ssn}}{{/ldctx.profile}}") == f"{whole} 123"
    assert render("{{ldctx.user.profile}}", MULTI) == whole
    assert ("456" in render("{{ldctx.profile.bank}}")) == ("456" in whole)
    assert render("{{ldctx.profile.ssn}} {{ldctx}}") == '123 {"kind":"user","key":"u"}'
    assert render("{{ldctx}}", MULTI) == '{"kind":"multi","key":"org:o:user:u"}'
