"""`ldai init`: writes a flags file, a suite and sample rows that run as they are."""

import csv
import io
import json
import os
import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ldai import rubrics
from ldai._values import escape_control_characters
from ldai.errors import DataError, build_missing_extra_error
from ldai.providers._routes import BUILT_IN_ROUTES
from ldai.providers.local import DEFAULT_MODEL

# A low-priced model of each vendor, in the order in which their API keys are checked.
_DEFAULT_MODELS = {
    "openai": "gpt-6-luna",
    "anthropic": "claude-haiku-5-5",
    "gemini": "gemini-3.8-flash",
    "mistral": "mistral-small-latest",
    "groq": "openai/gpt-oss-120b",
    "openrouter": "openai/gpt-6-luna",
}
_JUDGE_KEY = rubrics.FAITHFULNESS.key

_SUITE = f"""\
# Run this with: ldai eval --suite suite.toml

[data]
path = "replies.csv"
label = "ok"  # A column that says which replies are good, to check the judge against.

[run]
flags = "flags.json"
out = "results.jsonl"  # A second run reuses these, and pays only for what has changed.

[[judges]]
key = "{_JUDGE_KEY}"  # A flag in flags.json.

# To fail a CI job when the mean score is too low:
# [gate]
# fail_under = 0.8
"""

# Each is a question, what was retrieved for it, a faithful reply, and an unfaithful one.
_SAMPLES = [
    (
        "Can I get a refund on my annual plan?",
        "Annual plans can be refunded within 30 days of purchase.",
        "You can get a refund on an annual plan within 30 days of purchase.",
        "Annual plans are never refunded.",
    ),
    (
        "Is shipping free?",
        "Orders over 50 euros ship free within the EU.",
        "Shipping in the EU is free for orders over 50 euros.",
        "All orders ship free worldwide.",
    ),
    (
        "How long does the battery last?",
        "The battery lasts ten hours and charges over USB-C.",
        "The battery lasts ten hours.",
        "The battery lasts two days.",
    ),
    (
        "What are the rules for passwords?",
        "Passwords must have at least twelve characters.",
        "A password must have at least twelve characters.",
        "Passwords need twelve characters, and they expire every month.",
    ),
    (
        "Does the free tier have a rate limit?",
        "The API allows 100 requests a minute on the free tier.",
        "The free tier allows 100 requests a minute.",
        "The free tier allows 1,000 requests a minute.",
    ),
    (
        "When can I reach support?",
        "Support answers by chat from Monday to Friday.",
        "You can reach support by chat from Monday to Friday.",
        "You can phone support at any hour.",
    ),
]


def write_starter_files(directory: Path, model: str | None) -> None:
    """Write the three files and print the next command. If any of them exists, write none."""
    model, reason = (_validate_model(model), "") if model is not None else _select_model()
    files = {
        directory / "flags.json": json.dumps({"flagValues": _build_flags(model)}, indent=2) + "\n",
        directory / "suite.toml": _SUITE,
        directory / "replies.csv": _build_replies_csv(),
    }
    # The command that is printed below would overwrite the last two.
    output_paths = [*files, directory / "results.jsonl", directory / "report.html"]
    if existing := [str(path) for path in output_paths if os.path.lexists(path)]:
        raise DataError(
            f"nothing was written, because these files exist: {', '.join(existing)}. "
            "Name a new directory, as in: ldai init DIRECTORY"
        )
    directory.mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        with path.open("x", encoding="utf-8") as file:
            file.write(text)

    lines = [f"Wrote {', '.join(map(str, files))}.", *_describe_model(model, reason)]
    suite, report = (shlex.quote(str(directory / name)) for name in ("suite.toml", "report.html"))
    lines += [
        "",
        "Next, score the sample replies:",
        "",
        f"  ldai eval --suite {suite} --html {report}",
    ]
    print(*map(escape_control_characters, lines), sep="\n")


def _validate_model(model: str) -> str:
    route, _, name = model.partition(":")
    if model != "local" and not (route in BUILT_IN_ROUTES and name.strip()):
        raise DataError(
            f"--model must be local or ROUTE:NAME, such as openai:gpt-6-luna, got {model!r}. "
            f"The routes are {', '.join(BUILT_IN_ROUTES)}"
        )
    return model


def _select_model() -> tuple[str, str]:
    """Return a model whose API key is set, and the reason for the choice."""
    key_variables_by_route: dict[str, str] = {}
    for route, row in BUILT_IN_ROUTES.items():
        for variable in row.key_variables:
            if os.environ.get(variable, "").strip():
                key_variables_by_route.setdefault(route, variable)
    for route, name in _DEFAULT_MODELS.items():
        if route in key_variables_by_route:
            return f"{route}:{name}", f", because {key_variables_by_route[route]} is set"
    for route, variable in key_variables_by_route.items():
        raise DataError(
            f"{variable} is set, but its route has no default model. "
            f"Run: ldai init --model {route}:NAME (or --model local, which needs no key)"
        )
    return "local", ", because no vendor's API key is set"


def _describe_model(model: str, reason: str) -> list[str]:
    if model != "local":
        return [f"The judge is {model}{reason}."]
    lines = [f"The judge runs on this machine{reason}. Its first run downloads a 370 MB model."]
    if not (find_spec("torch") and find_spec("transformers")):
        lines.append(str(build_missing_extra_error("local", "It")))
    return lines


def _build_flags(model: str) -> dict[str, Any]:
    if model == "local":
        return {_JUDGE_KEY: rubrics.FAITHFULNESS.to_flag(f"local:{DEFAULT_MODEL}")}
    route, _, name = model.partition(":")
    bot = {
        "_ldMeta": {"enabled": True, "mode": "completion"},
        "provider": {"name": route},
        "model": {"name": name},
        "messages": [{"role": "system", "content": "Answer from these notes only: {{documents}}"}],
        "judgeConfiguration": {"judges": [{"key": _JUDGE_KEY, "samplingRate": 1}]},
    }
    return {_JUDGE_KEY: rubrics.FAITHFULNESS.to_flag(model), "support-bot": bot}


def _build_replies_csv() -> str:
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(["input", "documents", "output", "ok"])
    for question, document, faithful, unfaithful in _SAMPLES:
        table.writerow([question, document, faithful, "yes"])
        table.writerow([question, document, unfaithful, "no"])
    return text.getvalue()
