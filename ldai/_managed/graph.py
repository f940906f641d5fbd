"""An agent graph: agent configs, and the handoffs between them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ldai._managed.configs import AIAgentConfig
from ldai.tracker._graph_tracker import AIGraphTracker


@dataclass(slots=True)
class Edge:
    """A handoff from one agent to another. `handoff` is the flag's own data for it."""

    key: str
    source_config: str
    target_config: str
    handoff: dict[str, Any]


class AgentGraphNode:
    """One agent of a graph, with the edges that leave it."""

    def __init__(self, config: AIAgentConfig, edges: list[Edge]) -> None:
        self._config = config
        self._edges = edges

    def get_key(self) -> str:
        """Return the agent's flag key."""
        return self._config.key

    def get_config(self) -> AIAgentConfig:
        """Return the agent's config. Its trackers carry the graph's key."""
        return self._config

    def get_edges(self) -> list[Edge]:
        """Return the edges that leave this agent."""
        return list(self._edges)

    def is_terminal(self) -> bool:
        """Return whether no edge leaves this agent."""
        return not self._edges

    def __repr__(self) -> str:
        return f"AgentGraphNode({self.get_key()!r})"


class AgentGraphDefinition:
    """A resolved graph of agents. `agent_graph` returns one.

    A disabled graph has no nodes. `fallback_reason` says why, unless it was switched off.
    """

    def __init__(
        self,
        key: str,
        nodes: list[AgentGraphNode],
        tracker_factory: Callable[[], AIGraphTracker],
        fallback_reason: str | None = None,
    ) -> None:
        """The first node is the root."""
        self.key = key
        self.enabled = bool(nodes)
        self.fallback_reason = fallback_reason
        self._tracker_factory = tracker_factory
        self._nodes = {node.get_key(): node for node in nodes}
        self._children: dict[str, list[str]] = {}
        self._parents: dict[str, list[str]] = {key: [] for key in self._nodes}
        for source, node in self._nodes.items():
            self._children[source] = list(dict.fromkeys(e.target_config for e in node.get_edges()))
            for target in self._children[source]:
                self._parents[target].append(source)

    def root(self) -> AgentGraphNode | None:
        """Return the node where a run starts, or `None` if the graph is disabled."""
        return next(iter(self._nodes.values()), None)

    def get_node(self, key: str) -> AgentGraphNode | None:
        """Return the node with this key, or `None`."""
        return self._nodes.get(key)

    def get_child_nodes(self, node_key: str) -> list[AgentGraphNode]:
        """Return the nodes that this one can hand off to."""
        return [self._nodes[key] for key in self._children.get(node_key, ())]

    def get_parent_nodes(self, node_key: str) -> list[AgentGraphNode]:
        """Return the nodes that can hand off to this one."""
        return [self._nodes[key] for key in self._parents.get(node_key, ())]

    def terminal_nodes(self) -> list[AgentGraphNode]:
        """Return the nodes that hand off to no other."""
        return [node for node in self._nodes.values() if node.is_terminal()]

    def create_tracker(self) -> AIGraphTracker:
        """Create the tracker for one run of the whole graph."""
        return self._tracker_factory()

    def traverse[T](self, fn: Callable[[AgentGraphNode, Mapping[str, T]], T]) -> dict[str, T]:
        """Call `fn(node, results)` once for each node that the root reaches, parents first.

        `results` holds what `fn` returned for the node's ancestors. An edge that closes a cycle
        is ignored. Returns every result by key, in the order visited.
        """
        children = self._get_acyclic_children()
        return self._visit_nodes(fn, children, _sort_topologically(children))

    def reverse_traverse[T](
        self, fn: Callable[[AgentGraphNode, Mapping[str, T]], T]
    ) -> dict[str, T]:
        """Like `traverse`, but children come first, and `results` holds the descendants' values."""
        children = self._get_acyclic_children()
        parents: dict[str, list[str]] = {key: [] for key in children}
        for source, targets in children.items():
            for target in targets:
                parents[target].append(source)
        return self._visit_nodes(fn, parents, _sort_topologically(parents))

    def _visit_nodes[T](
        self,
        fn: Callable[[AgentGraphNode, Mapping[str, T]], T],
        dependents: dict[str, list[str]],
        order: list[str],
    ) -> dict[str, T]:
        results: dict[str, T] = {}
        indices = {key: index for index, key in enumerate(order)}
        # Bit masks of indices: a copy of the results for each node would be quadratic.
        dependency_masks = dict.fromkeys(order, 0)
        for index, key in enumerate(order):
            mask = dependency_masks.pop(key)
            results[key] = fn(self._nodes[key], _DependencyResults(results, indices, mask))
            for dependent in dependents[key]:
                dependency_masks[dependent] |= mask | 1 << index
        return dict(results)

    def _get_acyclic_children(self) -> dict[str, list[str]]:
        """Return the reachable nodes' children, without the edges that lead back to an ancestor."""
        if (root := self.root()) is None:
            return {}
        children: dict[str, list[str]] = {root.get_key(): []}
        stack = {root.get_key(): iter(self._children[root.get_key()])}
        while stack:
            key, unvisited = stack.popitem()
            if (child := next(unvisited, None)) is None:
                continue
            stack[key] = unvisited
            if child not in stack:
                children[key].append(child)
            if child not in children:
                children[child] = []
                stack[child] = iter(self._children[child])
        return children


def _sort_topologically(dependents: dict[str, list[str]]) -> list[str]:
    in_degrees = Counter(key for keys in dependents.values() for key in keys)
    order = [key for key in dependents if not in_degrees[key]]
    for key in order:
        for dependent in dependents[key]:
            in_degrees[dependent] -= 1
            if not in_degrees[dependent]:
                order.append(dependent)
    return order


class _DependencyResults[T](Mapping[str, T]):
    """The results that one node depends on."""

    def __init__(self, results: dict[str, T], indices: dict[str, int], mask: int) -> None:
        self._results = results
        self._indices = indices
        self._mask = mask

    def __getitem__(self, key: str) -> T:
        if not self._mask >> self._indices[key] & 1:
            raise KeyError(key)
        return self._results[key]

    def __iter__(self) -> Iterator[str]:
        bits = reversed(f"{self._mask:b}")
        return (key for key, bit in zip(self._indices, bits, strict=False) if bit == "1")

    def __len__(self) -> int:
        return self._mask.bit_count()

    def __repr__(self) -> str:
        return repr(dict(self))
