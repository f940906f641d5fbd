"""Builds real results from lists of scores, with no model."""

from ldai import batch
from ldai.checks import criterion


def make_score_criterion(lower_is_better=False):
    """A criterion whose score is the first word of the output. Any other word is an error."""

    @criterion(lower_is_better=lower_is_better)
    async def quality(sample):
        return float(sample.output.split()[0])

    return quality


def make_results(scores, *, lower_is_better=False, out=None, **columns):
    """Each other keyword is a column of the data, with a value for every row."""
    rows = [
        {"input": f"q{n}", "output": str(score), **{k: v[n] for k, v in columns.items()}}
        for n, score in enumerate(scores)
    ]
    return batch.run(rows, [make_score_criterion(lower_is_better)], out=out)


def compare_scores(old, new, **columns):
    """Two generated sides, whose responses are given. An exception in them is raised."""

    def make_task(outputs):
        async def task(input):
            output = outputs[int(input)]
            if isinstance(output, Exception):
                raise output
            return str(output)

        return task

    rows = [{"input": str(n), **{k: v[n] for k, v in columns.items()}} for n in range(len(old))]
    return batch.run(
        rows, [make_score_criterion()], task={"old": make_task(old), "new": make_task(new)}
    )


def summarize_scores(scores, threshold=0.5, **options):
    return batch.summarize(make_results(scores, **options), threshold).judges[0]


def get_gates_by_name(results, **limits):
    """Each gate's result, by its name."""
    return {result.gate: result for result in check_limits(results, **limits)}


def format_findings(results, **limits):
    """The findings, as one text."""
    summary = batch.summarize(results)
    gates = batch.check_gates(results, summary, batch.Gate(**limits))
    return " ".join(finding.text for finding in batch.findings(summary, gates))


def make_record(row, score, **fields):
    """A record of the judge `quality`, with an input of its own."""
    defaults = {"judge": "quality", "input": f"q{row}", "output": "a", "row_hash": str(row)}
    return batch.Record(row=row, score=score, **defaults | {"input_hash": str(row)} | fields)


def make_judge_results(scores_by_judge, **fields):
    """Results with one series for each key. `fields` apply to every record."""
    return batch.Results.from_records(
        make_record(row, float(score), judge=judge, **fields)
        for judge, scores in scores_by_judge.items()
        for row, score in enumerate(scores, 1)
    )


def check_limits(results, **limits):
    return batch.check_gates(results, batch.summarize(results), batch.Gate(**limits))
