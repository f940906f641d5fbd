"""The public entry points of a batch run."""

from typing import Unpack

from ldai.batch._results import Results
from ldai.batch._runner.executor import execute_plan, execute_plan_async
from ldai.batch._runner.plan import Plan, Rows, RunOptions
from ldai.batch._runner.scorers import Criteria


def run(rows: Rows, criteria: Criteria, **options: Unpack[RunOptions]) -> Results:
    """Score every row with every criterion, blocking. It also works in a Jupyter notebook.

    The arguments, result and exceptions are those of `run_async`.

    Example:
        results = batch.run(batch.DataFile("replies.csv"), [judge], out="results.jsonl")
    """
    return execute_plan(Plan(rows, criteria, **options))


async def run_async(rows: Rows, criteria: Criteria, **options: Unpack[RunOptions]) -> Results:
    """Score every row with every criterion. Sampling rates are ignored, and no event is sent.

    Args:
        rows: `Row`s, dicts, a `DataFile`, or a pandas or polars frame.
        criteria: Criteria or functions of a `Sample`, or a dict of named variants of them.

    Keyword Args:
        task: A sync or async function that generates each row's response. It gets the input, and
            each column that it has a parameter for. It returns the response, or a dict with
            `output` and optionally `documents`, `tool_calls`, `tokens` and `model`, whose other
            keys become columns. A dict of named functions is compared against its first one.
            Its responses are reused from `out` only if it has a `fingerprint` attribute.
        out: The results file, to which each result is appended as it arrives. A rerun makes only
            the calls whose results are missing, failed or outdated.
        repeat: The number of times to judge each response, to measure how often verdicts flip.
            Default: 1.
        trials: The number of responses to generate for each row, for pass@k and pass^k.
            Default: 1.
        combine: Make one call for judges that share a model. It costs less, but can shift scores.
        sample: Cover only this many rows, chosen at random.
        seed: The random seed of `sample` and `stop_early`. Default: 0.
        ids: Cover only the rows with these ids. A row without an id has its number.
        concurrency: The maximum number of concurrent calls. Default: 16.
        rate: The maximum number of model calls to start per second.
        timeout: The timeout of each call in seconds, excluding waits for a provider's rate limit.
            Default: 300.
        gate: The gates to validate before any call and to save in `out`, for `ldai report`.
        stop_early: Judge rows in random order, and stop as soon as `gate` is decided.
        batch_api: Send judge calls through the provider's batch API. It requires `out`.
        prices: A TOML or JSON file, or a mapping, of USD per million tokens by `ROUTE:NAME`.
        on_progress: Called once for each result.
        on_batch_status: Called with a line of text when a provider batch job's status changes.
        before_calls: Called once before the first model call, and not if every result is reused.

    Returns:
        The results. An invalid key, an exhausted quota, an unknown model or an outage ends the
        run, and `Results.stopped` then has the reason.

    Raises:
        DataError: An option, row or criterion is unusable. For a list, frame or `DataFile`, this
            is raised before any call.

    Example:
        results = await batch.run_async(questions, [judge], task={"old": ask_v1, "new": ask_v2})
    """
    return await execute_plan_async(Plan(rows, criteria, **options))
