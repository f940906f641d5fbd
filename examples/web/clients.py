"""The clients that the Django and Celery examples share: one of each per process.

They need LAUNCHDARKLY_SDK_KEY, a completion config `support-bot` with judges attached, and the
key of each vendor that those flags name. The bot's prompt shows the documents with `{{documents}}`.
Judged conversations go to JOURNAL, a file or a PostgreSQL URL, which is journal.db by default.
"""

import os

from ldclient import Config, LDClient

from ldai import LDAIClient
from ldai.journal import Journal
from ldai.providers import Providers

relay = os.environ.get("LAUNCHDARKLY_RELAY_URL")
addresses = {"stream_uri": relay, "events_uri": relay} if relay else {}

ld_client = LDClient(Config(os.environ["LAUNCHDARKLY_SDK_KEY"], **addresses))
ai = LDAIClient(ld_client, runner_factory=Providers())
journal = Journal(os.environ.get("JOURNAL", "journal.db"))
