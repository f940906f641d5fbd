"""The configs that produce responses, and so can have judges attached."""

from functools import cached_property
from typing import Any

from ldai._configs.config import AIConfig, Variables
from ldai._values import copy_json
from ldai.models import JudgeConfiguration, LDMessage, LDTool
lazy from ldai._evaluation.evaluator import Evaluator


class JudgedConfig(AIConfig):
    """A config that produces responses, and so can have tools and judges attached."""

    def _warn_if_judges_are_unused(self) -> None:
        """Warn if it has attached judges, and the application has not asked for them."""
        if self._flag.judges and not {"evaluator", "judge_configuration"} & vars(self).keys():
            self._host.warnings.warn(
                "The judges attached to %r do not run by themselves. Pass background= to the "
                "model, or background=None to the run if you judge its replies in another way.",
                self.key,
            )

    @cached_property
    def tools(self) -> dict[str, LDTool] | None:
        """The tools that the model may call, by key."""
        if not self._flag.tools:
            return None
        return {key: LDTool(*fields) for key, fields in self._flag.copy_tool_fields()}

    @cached_property
    def judge_configuration(self) -> JudgeConfiguration | None:
        """The keys and sampling rates of the attached judges."""
        judges = list(self._flag.judges)
        return JudgeConfiguration(judges, variables=self._variables or {}) if judges else None

    @cached_property
    def output_format(self) -> dict[str, Any] | None:
        """The JSON Schema of the reply."""
        schema: dict[str, Any] | None = copy_json(self._flag.output_format)
        return schema

    @cached_property
    def evaluator(self) -> Evaluator:
        """The attached judges at their sampling rates. Empty if the client has no factory."""
        judges, context = self._flag.judges, self._context
        evaluator: Evaluator = self._host.build_attached_evaluator(judges, context, self._variables)
        return evaluator


class AICompletionConfig(JudgedConfig):
    """A config whose prompt is a list of `messages`."""

    KIND = "completion"
    messages: list[LDMessage] | None = None

    def _render(self, variables: Variables) -> None:
        self.messages = self._render_messages(variables)


class AIAgentConfig(JudgedConfig):
    """A config whose prompt is one string of `instructions`."""

    KIND = "agent"
    instructions: str | None = None

    def _render(self, variables: Variables) -> None:
        if template := self._flag.instructions:
            self.instructions = template.render(variables, self._host.privacy.view(self._context))

    @property
    def prompt(self) -> list[LDMessage]:
        """The instructions, as a system message."""
        return [LDMessage("system", self.instructions)] if self.instructions else []
