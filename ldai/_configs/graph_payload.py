"""Parses a graph flag."""

from typing import Any, NamedTuple

from ldai._configs.fields import PayloadFields
from ldai._configs.payload import FlagMetadata, parse_metadata
from ldai._values import copy_json


class EdgePayload(NamedTuple):
    """An edge, as the flag stores it."""

    key: str
    handoff: dict[str, Any]


class GraphPayload(NamedTuple):
    """A parsed graph. Unlike a config, it is enabled by default."""

    meta: FlagMetadata
    root: str | None
    edges: dict[str, list[EdgePayload]]

    def node_keys(self) -> list[str]:
        """Return the key of every agent that it names, the root first."""
        targets = [link.key for links in self.edges.values() for link in links]
        return list(dict.fromkeys([self.root, *targets, *self.edges])) if self.root else []


def parse_graph(key: str, payload: object) -> GraphPayload:
    """Parse a graph. A disabled one has no nodes, and its other fields are not validated."""
    meta = parse_metadata(payload)
    if meta.enabled is False:
        return GraphPayload(meta, None, {})
    body = PayloadFields(copy_json(payload))
    sources = body.child("edges") or PayloadFields({})
    edges = {
        source: [
            EdgePayload(e.key(), e.get("handoff", dict) or {})
            for e in sources.children(source) or ()
        ]
        for source in sources.values
    }
    return GraphPayload(meta, body.get("root", str), edges)
