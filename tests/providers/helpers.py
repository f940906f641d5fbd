from aiohttp import web

from tests.support.vendor import reply_with_error, reply_with_score

RETRY_IMMEDIATELY = {"retry-after-ms": "1"}


def create_judge(kit, key="accuracy", **options):
    return kit.ai.create_judge(key, kit.context, **options)


def reply_with_json(status, body):
    return lambda received: web.json_response(body, status=status)


def reject_if_contains(fragment, message, **fields):
    return lambda received: (
        reply_with_error(message, **fields) if fragment in received.text else reply_with_score(0.75)
    )
