"""Judging on other machines. Run workers with: celery -A celery_judges worker

The web process calls `queue_judging`. Set REDIS_URL for the broker, and JOURNAL to a PostgreSQL
URL that all the workers share.
"""

import os

from celery import Celery, signals
from clients import ai, journal, ld_client

from ldai import EvaluationJob, RunError

app = Celery(broker=os.environ["REDIS_URL"])


@signals.worker_process_init.connect
def restart_client_threads(**_):
    ld_client.postfork()


@signals.worker_process_shutdown.connect
def shut_down(**_):
    ai.shutdown()


# A job whose worker dies is delivered again, and the journal keeps it from being scored twice.
@app.task(
    name="judge",
    acks_late=True,
    reject_on_worker_lost=True,
    autoretry_for=[RunError],  # LaunchDarkly did not accept the scores.
    retry_backoff=True,
    retry_kwargs={"max_retries": 15, "argsrepr": "(job)"},
)
def judge(job_json):
    ai.run_job(EvaluationJob.from_json(job_json), journal=journal)


def queue_judging(config, context, question, answer, documents, tracker):
    job = EvaluationJob.create(
        config.judge_configuration, context, question, answer, tracker=tracker, documents=documents
    )
    if job.sampled:
        # Celery logs a task's arguments unless `argsrepr` replaces them.
        judge.apply_async([job.to_json()], argsrepr="(job)")
