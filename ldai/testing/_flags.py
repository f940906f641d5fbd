"""Builders for flag payloads. Extra keywords become fields, in the flag's own spelling."""

from collections.abc import Iterable, Mapping
from typing import Any

from ldai._messages.parsing import parse_conversation
from ldai._messages.rendering import to_text_messages
from ldai._values import drop_none
from ldai.models import LDTool

_ARGUMENTS = {
    "completion": "prompt",
    "agent": "instructions",
    "judge": "rubric, metric_key, instructions",
    "graph": "root, edges",
}
# The fields that ldai reads, or warns of, in some kind of flag.
_FIELDS = {
    "classifiers",
    "evaluationMetricKeys",
    "isInverted",
    "judgeConfiguration",
    "outputFormat",
    "skills",
}


def completion_flag(prompt: str | Iterable[Any] = "Be helpful.", **options: Any) -> dict[str, Any]:
    """Build a completion config's payload. A plain `prompt` is its system message.

    The options of every builder are `model`, `provider`, `parameters`, `judges` (key to sampling
    rate), `tools` (`LDTool`s), `enabled`, `variation_key` and `version`. A flag's other fields keep
    their own spelling, as in `outputFormat=` or `isInverted=`. Any other keyword is a `TypeError`.
    """
    return _build_flag("completion", {"messages": _build_messages(prompt)}, **options)


def agent_flag(instructions: str = "Be helpful.", **options: Any) -> dict[str, Any]:
    """Build an agent config's payload. It takes the options of `completion_flag`."""
    return _build_flag("agent", {"instructions": instructions}, **options)


def judge_flag(
    rubric: str | Iterable[Any] = "Rate the response's accuracy.",
    *,
    metric_key: str | None = "$ld:ai:judge:accuracy",
    instructions: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Build a judge config's payload. A plain `rubric` is its system message.

    `instructions` go before the rubric. It also takes the options of `completion_flag`.
    """
    body = {"messages": _build_messages(rubric), "instructions": instructions}
    return _build_flag("judge", {**body, "evaluationMetricKey": metric_key}, **options)


def graph_flag(root: str, edges: Mapping[str, Iterable[str]], **options: Any) -> dict[str, Any]:
    """Build an agent graph's payload. `edges` maps each agent to those it may hand off to."""
    edge_payloads = {source: [{"key": key} for key in targets] for source, targets in edges.items()}
    return _build_flag(
        "graph", {"root": root, "edges": edge_payloads}, model=None, provider=None, **options
    )


def _build_messages(prompt: str | Iterable[Any]) -> list[dict[str, Any]]:
    if isinstance(prompt, str):
        return [{"role": "system", "content": prompt}]
    return [message.to_dict() for message in to_text_messages(parse_conversation(prompt))]


def _build_flag(
    mode: str,
    body: Mapping[str, Any],
    /,
    *,
    model: str | None = "test-model",
    provider: str | None = "test",
    parameters: Mapping[str, Any] | None = None,
    judges: Mapping[str, float] | None = None,
    tools: Iterable[LDTool] | None = None,
    enabled: bool = True,
    variation_key: str = "on",
    version: int = 1,
    **fields: Any,
) -> dict[str, Any]:
    if unknown := sorted(fields.keys() - _FIELDS):
        raise TypeError(
            f"{mode}_flag() has no argument {unknown[0]!r}. It takes {_ARGUMENTS[mode]}, "
            "model, provider, parameters, judges, tools, enabled, variation_key, version, and the "
            f"flag fields {', '.join(sorted(_FIELDS))}"
        )
    if parameters and not model:
        raise ValueError(f"parameters require a model, got model={model!r}")
    attached = [{"key": key, "samplingRate": rate} for key, rate in (judges or {}).items()]
    return drop_none(
        _ldMeta={
            "enabled": enabled,
            "variationKey": variation_key,
            "version": version,
            "mode": mode,
        },
        model=model and drop_none(name=model, parameters=parameters),
        provider=provider and {"name": provider},
        tools=tools and {tool.name: tool.to_dict() for tool in tools},
        **({"judgeConfiguration": {"judges": attached}} if attached else {}),
        **body,
        **fields,
    )
