"""The candidate that `--generate` names."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from ldclient import Context

from ldai._configs.template import Template
from ldai._evaluation.protocols import PlannedCall
from ldai._managed.agent import ManagedAgent
from ldai._managed.model import ManagedModel
from ldai._messages.parsing import parse_conversation
from ldai._messages.rendering import render_messages, to_text_messages
from ldai._messages.sample import get_prompt_messages
from ldai._messages.types import Message, get_canonical_role, iter_media
from ldai._runners.adapter import adapt_runner
from ldai.batch import Row
from ldai.batch._hashes import hash_values
from ldai.batch._runner.cache_keys import format_model_name
from ldai.batch._runner.generation import (
    TYPICAL_RESPONSE_TOKENS,
    GenerationRequest,
    ResponseGenerator,
    get_function_fingerprint,
)
from ldai.client import LDAIClient
from ldai.errors import DataError, format_error

_CHARACTERS_PER_TOKEN = 4


class ConfigGenerator(ResponseGenerator):
    """Runs a completion or agent config on each row, as a managed model or agent.

    Attributes:
        attached_judges: The keys of the judges that the config has in production.
    """

    def __init__(
        self,
        ai: LDAIClient,
        key: str,
        context: Context,
        *,
        is_agent: bool,
        variables: Mapping[str, Any],
        tools: object,
    ) -> None:
        self._key, self._variables = key, variables
        get_template = ai.agent_config_template if is_agent else ai.completion_config_template
        config = get_template(key, context)
        if not config.enabled:
            reason = config.fallback_reason or "it is disabled"
            raise DataError(f"the config {key!r} cannot run: {reason}")
        self._templates = [(message.role, Template(message.content)) for message in config.prompt]
        definitions = [*(config.tools or {}).values()] if is_agent else []
        functions = {t.name: getattr(tools, t.name) for t in definitions if hasattr(tools, t.name)}
        if missing := [t.name for t in definitions if not (t.hosted or t.name in functions)]:
            raise DataError(
                f"the agent {key!r} needs functions for its tools {missing}; "
                "name the module that has them with --tools"
            )
        self._create: Callable[..., ManagedModel | ManagedAgent | None] = (
            partial(ai.create_agent, key, context, tools=functions)
            if is_agent
            else partial(ai.create_model, key, context)
        )
        # A change to a tool's code cannot be detected, so each must declare its version.
        versions = {name: get_function_fingerprint(tool) for name, tool in functions.items()}
        self.is_reusable = all(versions.values())
        self._tool_settings = [[t.to_dict(), versions.get(t.name)] for t in definitions]
        self.model = format_model_name(self._create_managed(variables).config.served_by)
        attached = config.judge_configuration.judges if config.judge_configuration else []
        self.attached_judges = [judge.key for judge in attached]

    def validate_rows(self, rows: Iterable[Row]) -> list[str]:
        """Reject a prompt variable that no row fills, and return notes on what is not sent."""
        names = {name for _, template in self._templates for name in template.names}
        never_filled: set[str] | None = None
        notes = {}
        for row in rows:
            if never_filled is None or never_filled:
                unresolved: list[str] = []
                for _, template in self._templates:
                    template.render(self._get_variables(row), None, unresolved)
                never_filled = set(unresolved).intersection(never_filled or unresolved)
            if row.documents and not names & {"documents", row.names.get("documents")}:
                notes["documents"] = (
                    f"The prompt of {self._key} has no {{{{documents}}}}, "
                    "so only the judges see the documents."
                )
            first_messages = () if isinstance(row.history, str) else row.history[:1]
            if self._has_system_prompt and any(_is_system(m.role) for m in first_messages):
                notes["system"] = f"The prompt of {self._key} replaces the rows' system messages."
        if never_filled:
            raise DataError(
                f"the prompt of {self._key!r} needs {{{{{min(never_filled)}}}}}, which no row has; "
                "add that column, or pass it with --variables"
            )
        return list(notes.values())

    def build_request(self, row: Row) -> GenerationRequest:
        """Render the prompt for the row. The judges see it too, as they do in production."""
        managed = self._create_managed(self._get_variables(row))
        config, turns = managed.config, self._get_turns(row)
        history = (*parse_conversation(config.prompt), *turns)
        input_tokens = len(render_messages(history)) // _CHARACTERS_PER_TOKEN
        model = config.to_dict().get("model", {})
        settings = [self.model, model.get("parameters"), model.get("region"), config.output_format]
        texts = [(m.role, m.content) for m in (*config.prompt, *to_text_messages(turns))]
        media_hashes = [part.sha256 for part in iter_media(turns)]
        # An empty prompt is not sent. The run judges the response, so no background queue does.
        prompt = turns[-1] if turns else ""
        return GenerationRequest(
            partial(managed.run_async, prompt, turns[:-1], background=None),
            history,
            hash_values([settings, texts, *media_hashes, *self._tool_settings])
            if self.is_reusable
            else None,
            PlannedCall(*config.served_by, input_tokens, TYPICAL_RESPONSE_TOKENS),
        )

    def _create_managed(self, variables: Mapping[str, Any]) -> ManagedModel | ManagedAgent:
        try:
            managed = self._create(variables=variables)
        except ValueError as error:
            raise DataError(f"the config {self._key!r} cannot run: {format_error(error)}") from None
        if managed is None:
            raise DataError(f"the config {self._key!r} cannot run: its prompt cannot be rendered")
        if config_error := adapt_runner(managed.config, managed.runner).config_error:
            raise DataError(f"the config {self._key!r} cannot run: {config_error}")
        return managed

    def _get_variables(self, row: Row) -> dict[str, Any]:
        documents = {"documents": list(row.documents)} if row.documents else {}
        return {**self._variables, "input": row.input, **documents, **row.columns}

    @property
    def _has_system_prompt(self) -> bool:
        return any(_is_system(role) for role, _ in self._templates)

    def _prompt_ends_with_input(self, row: Row) -> bool:
        role, template = self._templates[-1] if self._templates else ("", None)
        names = {"input", row.names.get("input", "input").partition(".")[0]}
        return role == "user" and template is not None and bool(template.names & names)

    def _get_turns(self, row: Row) -> list[Message]:
        """Return the messages that follow the prompt, without the old prompt and old steps."""
        messages = get_prompt_messages(parse_conversation(row.history))
        turns = [Message(m.role, m.parts, name=m.name) for m in messages]
        if self._prompt_ends_with_input(row):
            media = tuple(iter_media(turns))
            return [Message("user", media)] if media else []
        while turns and self._has_system_prompt and _is_system(turns[0].role):
            del turns[0]
        if turns and get_canonical_role(turns[-1].role) != "user":
            raise DataError("its conversation must end with a user's turn for the model to answer")
        return turns


def _is_system(role: str) -> bool:
    return get_canonical_role(role) == "system"
