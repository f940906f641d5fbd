"""The client for a blocking `LDClient`."""

from collections.abc import Callable
from typing import Self

lazy from ldclient import Config, LDClient

from ldai._concurrency.event_loop import call_async, is_async
from ldai._concurrency.lifecycle import finish_pending_work
from ldai._redaction import ClientRedactor, Redactor
from ldai._template_data import PrivateAttributes
from ldai.client._base import BaseClient
from ldai.client._config_service import ConfigService
from ldai.errors import MisuseError
from ldai.models import JudgeOverride, JudgeResult
from ldai.tracker._base_client import get_base_config
from ldai.tracker._events import BlockingSink
lazy from ldai._background.job import EvaluationJob
lazy from ldai._background.judged_response import JobJournal, JudgedResponse
lazy from ldai._background.run_job import JobRun
lazy from ldai._runners.runner import ConnectionOwner, RunnerFactory


class LDAIClient(BaseClient):
    """Resolves AI configs from an `LDClient`. It is thread-safe, so create one and share it.

    A lookup never calls a model, and returns a config whatever the flag holds.

    Args:
        ld_client: The LaunchDarkly client that serves the flags and delivers the events.
        runner_factory: Builds the runner for a config. Without one, no text leaves the process.
        judge_override: Changes the model, route or parameters of every judge.
        combine_judges: Attached judges, and those of a job, share a call where they can.
        ld_config: The `Config` that lists the private attributes. It is read from `ld_client`, so
            pass it only if that is a proxy or a mock.
        redact: Is applied to each string of a judged sample before it reaches a judge's runner, a
            job, a journal or a span. If it raises, nothing is sent.

    Raises:
        MisuseError: `ld_client` is an `AsyncLDClient`, or `redact` is not callable.

    Example:
        ai = LDAIClient(ld_client, runner_factory=Providers())
        result = ai.create_judge("accuracy", context).evaluate("2 + 2?", "4")
    """

    def __init__(
        self,
        ld_client: LDClient,
        *,
        runner_factory: RunnerFactory | None = None,
        judge_override: JudgeOverride | None = None,
        combine_judges: bool = False,
        ld_config: Config | None = None,
        redact: Redactor | None = None,
    ) -> None:
        if is_async(ld_client.variation):
            raise MisuseError("ld_client is an AsyncLDClient; use AsyncLDAIClient with it")
        self._ld_client = ld_client
        self._redactor = None if redact is None else ClientRedactor(redact)
        self._service = ConfigService(
            ld_client.variation,
            BlockingSink.for_client(ld_client),
            PrivateAttributes(ld_config or get_base_config(ld_client)),
            runner_factory,
            judge_override,
            combine_judges,
            self._redactor,
        )
        super().__init__(self._service)
        self._service.events.announce()

    def run_job(
        self,
        job: EvaluationJob,
        *,
        journal: JobJournal | None = None,
        on_judged: Callable[[JudgedResponse], object] | None = None,
    ) -> list[JudgeResult]:
        """Run a queued job, and wait until LaunchDarkly has its scores for the original run.

        A job that is run again repeats only the judges that failed, and sends only the scores
        that LaunchDarkly did not accept.

        Args:
            job: What to run. It has already been sampled.
            journal: Stores the judged response, and recognizes a redelivery in any process.
                Without it, a redelivery is recognized only in this process.
            on_judged: A sync or async function that gets the `JudgedResponse`.

        Returns:
            One result for each judge that the job sampled.

        Raises:
            MisuseError: The client has no `runner_factory`, or `journal` is not a `Journal`.
            RunError: LaunchDarkly did not accept the scores. They are saved, so retry the job.

        Example:
            results = ai.run_job(EvaluationJob.from_json(message), journal=journal)
        """
        return self._create_job_run(job, journal, on_judged).run()

    async def run_job_async(
        self,
        job: EvaluationJob,
        *,
        journal: JobJournal | None = None,
        on_judged: Callable[[JudgedResponse], object] | None = None,
    ) -> list[JudgeResult]:
        """The async form of `run_job`."""
        return await self._create_job_run(job, journal, on_judged).run_async()

    def _create_job_run(
        self,
        job: EvaluationJob,
        journal: JobJournal | None,
        on_judged: Callable[[JudgedResponse], object] | None,
    ) -> JobRun:
        evaluator, events = self._service.build_job_evaluator(job), self._service.events
        return JobRun(job, evaluator, events, self._redactor, journal, on_judged)

    def shutdown(self, timeout: float | None = None) -> bool:
        """Close the process's background evaluators and journals, this client and `ld_client`.

        Args:
            timeout: The maximum wait in seconds for all evaluators together. A journal then gets
                at least 2 seconds. The default is that of `BackgroundEvaluator.close`.

        Returns:
            Whether every submitted response was judged and stored.
        """
        try:
            return finish_pending_work(timeout)
        finally:
            self.close()
            self._ld_client.close()  # type: ignore[no-untyped-call]

    async def shutdown_async(self, timeout: float | None = None) -> bool:
        """The async form of `shutdown`."""
        return bool(await call_async("shutdown", self.shutdown, timeout))

    def close(self) -> None:
        """Release the connections of a `Providers` factory. The `LDClient` stays open."""
        if self._redactor is not None:
            self._redactor.close()
        if isinstance(factory := self._service.factory, ConnectionOwner):
            factory.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
