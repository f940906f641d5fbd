"""The base class of a managed model and a managed agent."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Unpack

from ldai._background.evaluator import BackgroundEvaluator
from ldai._managed.configs import AIAgentConfig, AICompletionConfig
from ldai._managed.output import OutputType
from ldai._managed.run import ManagedResult, ManagedRun
from ldai._messages.sample import SampleFields
from ldai._messages.types import Message
from ldai._runners.adapter import RunnerAdapter, adapt_runner
from ldai._runners.runner import Runner
from ldai.models import RunnerResult
lazy from ldai._messages.parsing import Messages, list_entries, parse_conversation, parse_prompt

type Prompt = str | Sequence[Any] | Message
"""The user's message: a string, a list of strings and image or PDF parts, or a `Message`."""


class RunOptions(SampleFields, total=False):
    """The options of one managed run.

    `output_type` and `background` override those given at creation. `sampling_key`, `session_id`,
    `documents` and the other fields of a `Sample` go to the attached judges, not to the model.
    """

    output_type: OutputType
    background: BackgroundEvaluator | None
    sampling_key: str | None
    session_id: str | None


def build_conversation(prompt: Prompt, history: Messages | None) -> tuple[Message, ...]:
    """Return `history`, followed by `prompt` as the user's turn."""
    return *parse_conversation(list_entries(history or ())), parse_prompt(prompt)


class Managed[C: (AICompletionConfig, AIAgentConfig)](ABC):
    """Runs a config, records each run, and submits the reply to the attached judges."""

    def __init__(
        self,
        config: C,
        runner: Runner | RunnerAdapter,
        *,
        output_type: OutputType = None,
        background: BackgroundEvaluator | None = None,
    ) -> None:
        self._adapter = adapt_runner(config, runner)
        self.config: C = config.with_model(*self._adapter.served_by)
        self.runner: Runner = self._adapter.runner
        self._options: RunOptions = {"output_type": output_type, "background": background}

    def run(
        self, prompt: Prompt, history: Messages | None = None, **options: Unpack[RunOptions]
    ) -> ManagedResult:
        """Answer `prompt`, and record the run.

        Args:
            prompt: The user's message: a string, or a list of strings and image or PDF parts.
            history: The conversation before it.
            **options: `output_type`, `background`, `sampling_key`, `session_id`, and what the
                judges should see besides the conversation, such as `documents`.

        Returns:
            The reply, with the run's metrics and tracker.

        Raises:
            RunError: The run failed. The failure has been recorded.

        Example:
            reply = model.run("When do you open?", documents=passages)
        """
        run = self._create_run(build_conversation(prompt, history), options)
        with run, run.observation.active():
            return run.finish(self._get_reply(run))

    async def run_async(
        self, prompt: Prompt, history: Messages | None = None, **options: Unpack[RunOptions]
    ) -> ManagedResult:
        """The async form of `run`."""
        run = self._create_run(build_conversation(prompt, history), options)
        with run, run.observation.active():
            return run.finish(await self._get_reply_async(run))

    def _create_run(self, messages: Sequence[Message], options: RunOptions) -> ManagedRun:
        if "background" not in options and self._options["background"] is None:
            self.config._warn_if_judges_are_unused()  # noqa: SLF001
        return ManagedRun(self.config, self._adapter, messages, **(self._options | options))

    @abstractmethod
    def _get_reply(self, run: ManagedRun) -> RunnerResult:
        """Call the model, and block until it has answered."""

    @abstractmethod
    async def _get_reply_async(self, run: ManagedRun) -> RunnerResult:
        """The async form of `_get_reply`."""
