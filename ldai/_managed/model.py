"""A completion config that runs and tracks itself."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Unpack

from ldai._managed.base import Managed, Prompt, RunOptions, build_conversation
from ldai._managed.configs import AICompletionConfig
from ldai._managed.run import ManagedRun
from ldai._managed.stream import END_OF_TEXT, AsyncTextStream, TextStream
from ldai.models import RunnerResult
lazy from ldai._messages.parsing import Messages


class ManagedModel(Managed[AICompletionConfig]):
    """Runs a completion config, and tracks each run. `create_model` returns one.

    It keeps no history, so it is safe to share between users.
    """

    def stream(
        self, prompt: Prompt, history: Messages | None = None, **options: Unpack[RunOptions]
    ) -> TextStream:
        """Answer `prompt` as `run` does, but yield the text as it arrives.

        Args:
            prompt: The user's message: a string, or a list of strings and image or PDF parts.
            history: The conversation before it.
            **options: The options of `run`.

        Returns:
            An iterator of text chunks. A runner that cannot stream yields one chunk.
        """
        run = self._create_run(build_conversation(prompt, history), options)
        return TextStream(run, self._stream_text(run))

    def stream_async(
        self, prompt: Prompt, history: Messages | None = None, **options: Unpack[RunOptions]
    ) -> AsyncTextStream:
        """The form of `stream` for `async for`."""
        run = self._create_run(build_conversation(prompt, history), options)
        return AsyncTextStream(run, self._stream_text(run))

    def _get_reply(self, run: ManagedRun) -> RunnerResult:
        return self._adapter.call(run.build_request(), "run_async")

    async def _get_reply_async(self, run: ManagedRun) -> RunnerResult:
        return await self._adapter.call_async(run.build_request())

    async def _stream_text(self, run: ManagedRun) -> AsyncGenerator[str]:
        with run:
            is_first_chunk = True
            async with aclosing(self._adapter.stream(run.build_request())) as chunks:
                async for chunk in chunks:
                    if not isinstance(chunk, str):
                        yield END_OF_TEXT
                        run.finish(chunk)
                    elif chunk:
                        if is_first_chunk:
                            is_first_chunk = False
                            run.tracker.track_time_to_first_token(run.get_elapsed_ms())
                        yield chunk
