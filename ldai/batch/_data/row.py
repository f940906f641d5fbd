"""One row of a data set, and its conversion to and from a sample."""

from collections.abc import Container, Mapping, Sequence
from copy import replace
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ldai._messages.sample import Sample
from ldai._messages.types import Message
from ldai.batch._data.labels import Label, Labels, build_labels, compute_mean_label
from ldai.errors import MisuseError
from ldai.models import ToolCall

# In a rubric, each of these names refers to a section of the judge's input: the value of a field.
_SECTION_FIELDS = {
    "input": "input",
    "output": "output",
    "response": "output",
    "expected_output": "expected",
    "documents": "documents",
}


@dataclass(frozen=True, slots=True)
class Row:
    """One response to judge, with its context and labels.

    Attributes:
        input: The question, or the conversation as text.
        output: The response. It is `None` only in rows that are read to generate responses.
        id: The row's identifier.
        expected: The correct answer, or several acceptable answers.
        label: The mean of `labels`, from 0 (bad) to 1 (good).
        documents: The retrieved documents.
        variables: The row's other columns, by their names in the data set.
        tool_calls: The tool calls that led to the response.
        labels: The labels that are not bound to a judge: one for each annotator, or `None`.
        messages: The conversation as a task receives it, if the input is one.
        expected_tools: The expected tool calls. `()` expects none, and `None` is unspecified.
        cluster: A value that is equal in rows that are not independent.
        annotations: All labels, each with its annotator, judge and note.
    """

    input: str
    output: str | None
    id: str | None = None
    expected: str | tuple[str, ...] | None = None
    label: float | None = None
    documents: tuple[str, ...] = ()
    variables: Mapping[str, Any] = field(default_factory=dict, hash=False)
    tool_calls: tuple[ToolCall, ...] = field(default=(), hash=False)
    labels: Labels = field(default=(), compare=False)
    messages: Sequence[Any] | None = field(default=None, compare=False, repr=False)
    _: KW_ONLY
    expected_tools: tuple[ToolCall, ...] | None = field(default=None, hash=False)
    cluster: str | None = None
    annotations: tuple[Label, ...] = field(default=(), compare=False, repr=False)
    # The reader sets the remaining fields.
    parsed: Sample | None = field(default=None, compare=False, repr=False)
    """The structured messages that `input` and `output` were rendered from."""
    names: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    """The column that each field was read from."""
    input_cell: str | None = field(default=None, compare=False, repr=False)
    """The serialized conversation, if earlier releases hashed that in place of `input`."""
    has_documents: bool = field(default=False, compare=False, repr=False)
    """Whether the row has a list of documents, even an empty one."""
    document_is_text: bool = field(default=False, compare=False, repr=False)
    """Whether the documents cell was one string, and not a list."""

    def __post_init__(self) -> None:
        if self.label is None and not (self.labels or self.annotations):
            return
        unbound_values = tuple(label.value for label in self.annotations if label.judge is None)
        labels = self.labels or unbound_values
        if self.label is None:
            object.__setattr__(self, "label", compute_mean_label(labels))
        elif len(labels) < 2:
            labels = (self.label,)
        object.__setattr__(self, "labels", labels)
        # `label` and `labels` have priority, since they are what a user sets or edits.
        if labels and unbound_values != tuple(value for value in labels if value is not None):
            bound = tuple(label for label in self.annotations if label.judge is not None)
            object.__setattr__(self, "annotations", build_labels(labels, "label") + bound)

    @classmethod
    def from_sample(cls, sample: Sample, **fields: Any) -> Row:
        """Build a row that keeps a sample's structured messages and media.

        Args:
            sample: The response and its context.
            **fields: Other fields of the row, such as `id`. They override the sample's.

        Returns:
            The row.
        """
        names = ("expected", "documents", "has_documents", "tool_calls", "expected_tools")
        defaults = {name: getattr(sample, name) for name in names}
        fields = {**defaults, "variables": dict(sample.variables), **fields}
        return cls(sample.input, sample.output, parsed=sample, **fields)

    @property
    def input_key(self) -> str:
        """The text whose hash identifies this input in stored results."""
        return self.input_cell or self.input

    @property
    def history(self) -> str | tuple[Message, ...]:
        """The input as structured messages, or as a string if it is plain text."""
        # `parsed` is stale if `dataclasses.replace` has changed `input`.
        return (
            self.parsed.history if self.parsed and self.parsed.input == self.input else self.input
        )

    @property
    def columns(self) -> dict[str, Any]:
        """The variables, and the row's other fields under their names in the data set."""
        return {**self._get_field_columns(), **self.variables}

    def get_sample_variables(self) -> dict[str, Any]:
        """Return the columns that a rubric can use by name.

        A column cannot shadow a section of the judge's input: `{{response}}` is always the
        response that is judged.
        """
        variables = self._get_field_columns(excluded=_SECTION_FIELDS)
        for name, value in self.variables.items():
            if name not in _SECTION_FIELDS or not self._has_section(_SECTION_FIELDS[name], value):
                variables[name] = value
        return variables

    def _get_field_columns(self, excluded: Container[str] = ()) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        for field_name, column in self.names.items():
            if column in excluded or field_name in ("tool_calls", "expected_tools"):
                continue
            if field_name == "documents" and self.document_is_text:
                columns[column] = "\n\n".join(self.documents)
            elif (value := getattr(self, field_name)) is not None:
                columns[column] = list(value) if isinstance(value, tuple) else value
        return columns

    def _has_section(self, field_name: str, variable: object) -> bool:
        # The rest of an object that a dotted name selects from stays, as in `{{input.lang}}`.
        if field_name not in self.names and isinstance(variable, dict):
            return False
        return field_name in ("input", "output") or bool(getattr(self, field_name))

    def sample(self) -> Sample:
        """Build the sample that criteria score.

        Returns:
            The sample, with the row's columns as variables.

        Raises:
            MisuseError: If `output` is `None`.
        """
        if self.output is None:
            raise MisuseError("Row.sample() needs a response, but output is None")
        fields: dict[str, Any] = {
            "expected": self.expected,
            "documents": self.documents or ([] if self.has_documents else None),
            "variables": self.get_sample_variables(),
            "expected_tools": self.expected_tools,
        }
        parsed = self.parsed
        if parsed and (parsed.input, parsed.output) == (self.input, self.output):
            if parsed.tool_calls == self.tool_calls:
                return replace(parsed, **fields)
            return Sample(parsed.history, parsed.response, tool_calls=self.tool_calls, **fields)
        return Sample(self.history, self.output, tool_calls=self.tool_calls, **fields)
