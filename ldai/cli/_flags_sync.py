"""`ldai flags pull` and `push`: converts between a flags file and LaunchDarkly's REST resources."""

import hashlib
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ldai._values import drop_none, escape_control_characters
from ldai.cli._check import check_judge
from ldai.cli._flags import read_flags
from ldai.cli._flags_api import AIConfigsApi, NotFoundError, open_api
from ldai.cli._flags_file import write_flags
from ldai.errors import DataError
lazy from ldai.batch._align.candidates import list_judge_messages

_CONCURRENCY = 4
_DISABLED = {"_ldMeta": {"enabled": False}}
# LaunchDarkly's own SDKs show a judge the conversation only through these variables. ldai drops
# such messages, so they change neither its requests nor the judge's fingerprint.
_CONVERSATION_MESSAGES = {
    "message_history": "MESSAGE HISTORY:\n{{message_history}}",
    "response_to_evaluate": "RESPONSE TO EVALUATE:\n{{response_to_evaluate}}",
}


def pull_flags(project: str, environment: str, out: Path) -> None:
    """Write each AI config's default variation to `out`, keeping that file's other flags."""
    existing = read_flags(out) if out.exists() else {}
    with open_api(project) as api:
        configs = api.list_configs()
        if not configs:
            raise DataError(f"the project {project!r} has no AI configs")
        with ThreadPoolExecutor(_CONCURRENCY) as pool:
            targetings = list(pool.map(lambda config: api.get(config["key"], "targeting"), configs))
        pulled = {
            config["key"]: _add_judge_fields(_select_variation(targeting, environment), config)
            for config, targeting in zip(configs, targetings, strict=True)
        }
    write_flags(out, existing | pulled, template=out)
    _print(f"Wrote {len(pulled)} AI configs of {project}/{environment} to {out}.")
    if local_keys := sorted(existing.keys() - pulled.keys()):
        _print(f"Kept these flags, which the project does not have: {', '.join(local_keys)}.")


def push_judge(path: Path, project: str, key: str, variation_key: str | None) -> None:
    """Create a variation of the judge `key` from a flags file, and verify the stored copy."""
    flags = read_flags(path)
    if key not in flags:
        raise DataError(f"--judge {key!r} is not in {path}, which has: {', '.join(flags):.300}")
    judge = check_judge(key, flags[key])
    if judge.direction == "suspect":
        raise DataError(
            f"lower may be better for {key!r}; set model.custom.lowerIsBetter in {path}"
        )
    with open_api(project) as api:
        content = _build_variation(flags[key], api.get("model-configs"))
        digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
        variation_key = variation_key or f"ldai-{digest[:10]}"
        config = _get_or_create_config(api, key, judge.metric_key, judge.lower_is_better)
        is_new = variation_key not in [variation["key"] for variation in config["variations"]]
        if is_new:
            body = {"key": variation_key, "name": variation_key, **content}
            api.post(key, "variations", body=body)
        versions = api.get(key, "variations", variation_key)["items"]
        stored = max(versions, key=lambda version: version["version"])
    if differences := ", ".join(_find_differences(content, stored)):
        raise DataError(
            f"the variation {variation_key!r} of {key!r} differs from {path} in {differences}. "
            + ("Do not serve it" if is_new else "It existed already; pass another --variation")
        )
    _print(
        f"{'Created' if is_new else 'Found'} the variation {variation_key} of {key}, and verified "
        "it. What is served has not changed: choose the variation in the config's targeting."
    )


def _select_variation(targeting: dict[str, Any], environment: str) -> dict[str, Any]:
    key, environments = targeting["key"], targeting["environments"]
    if environment not in environments:
        raise DataError(f"--environment {environment!r} is not one of: {', '.join(environments)}")
    rules = environments[environment]
    index = rules["fallthrough"].get("variation") if rules["enabled"] else rules.get("offVariation")
    if rules["enabled"] and index is None:
        weights = rules["fallthrough"]["rollout"]["variations"]
        index = max(weights, key=lambda entry: entry["weight"])["variation"]
        _print(f"{key}: its default rule is a rollout; wrote the variation with the largest share.")
    if rules["enabled"] and any(rules.get(name) for name in ("rules", "targets", "contextTargets")):
        _print(f"{key}: its targeting rules may serve some contexts another variation.")
    return dict(_DISABLED if index is None else targeting["variations"][index]["value"])


def _add_judge_fields(payload: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Add the fields that belong to the config. A served variation may lack them."""
    if config.get("mode") != "judge":
        return payload
    names = ("evaluationMetricKey", "isInverted")
    return payload | drop_none(**{name: config.get(name) for name in names})


def _build_variation(flag: dict[str, Any], models: list[dict[str, Any]]) -> dict[str, Any]:
    model = dict(flag.get("model") or {})
    name, provider = model.pop("name", ""), (flag.get("provider") or {}).get("name", "")
    # A variation gets its provider only through a model config.
    model_keys = [
        entry["key"]
        for entry in models
        if entry["id"] == name and (entry.get("provider") or "").casefold() == provider.casefold()
    ]
    if not model_keys:
        raise DataError(
            f"the project has no model config for provider {provider!r} and model {name!r}; "
            "add it as a custom model in LaunchDarkly"
        )
    messages = list_judge_messages(flag)
    for variable, content in _CONVERSATION_MESSAGES.items():
        if not any(variable in message["content"] for message in messages):
            messages.append({"role": "user", "content": content})
    model = {"modelName": name, **drop_none(**model)}
    return {"messages": messages, "model": model, "modelConfigKey": model_keys[0]}


def _get_or_create_config(
    api: AIConfigsApi, key: str, metric_key: str | None, lower_is_better: bool
) -> Any:
    fields = {"mode": "judge", "evaluationMetricKey": metric_key, "isInverted": lower_is_better}
    try:
        config = api.get(key)
    except NotFoundError:
        config = api.post(body={"key": key, "name": key, **fields})
        _print(f"Created the judge {key}. It is disabled until you change its targeting.")
    # These apply to every variation, so changing them would alter the served judge.
    for name, value in fields.items():
        if (stored := config.get(name) or False) != value:
            raise DataError(
                f"{key!r} has {name} = {stored!r} in LaunchDarkly, but {value!r} in the flags "
                "file; no variation was created"
            )
    return config


def _find_differences(sent: dict[str, Any], stored: dict[str, Any]) -> Iterator[str]:
    """Yield the fields that the server dropped or changed. It may add fields of its own."""
    for name, value in sent.items():
        if isinstance(value, dict) and isinstance(stored_value := stored.get(name) or {}, dict):
            yield from (f"{name}.{path}" for path in _find_differences(value, stored_value))
        elif stored.get(name) != value:
            yield name


def _print(message: str) -> None:
    print(escape_control_characters(message))
