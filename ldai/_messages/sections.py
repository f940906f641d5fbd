"""The input of a judge's runner: named sections that the judged text cannot forge, and media."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import islice, takewhile
lazy from hashlib import sha256

from ldai._messages.binary import has_data_url, has_no_visible_text, hide_data_urls
from ldai._messages.rendering import (
    LINE_BREAKS,
    PairedConversation,
    quote_raw_input,
    quote_response_text,
    render_response,
)
from ldai._messages.sample import Sample
from ldai._messages.types import MediaPart, Message, Part, TextPart, check_media, format_part
from ldai.errors import RunError
from ldai.models import LDMessage

HISTORY = "MESSAGE HISTORY"
DOCUMENTS = "DOCUMENTS"
EXPECTED = "EXPECTED RESPONSE"
RESPONSE = "RESPONSE TO EVALUATE"

MAX_JUDGED_CHARACTERS = 8_000_000
OMIT_MEDIA_HINT = '; set media="omit" (--omit-media) to judge the text alone'

_NO_DOCUMENTS = "(No documents were retrieved.)"
_ANY_ANSWER = "Any one of these answers is acceptable:"
_COMPARISON_HEADINGS = ("TASK", "STEPS OF A", "RESPONSE A", "STEPS OF B", "RESPONSE B")
_CONVERSATION_NOTE = "(The rest of the conversation. Grade all the assistant's turns as a whole.)"
# Above this count of matches, quoting every line is faster than inspecting each match.
_MAX_HEADING_MATCHES = 300
_MAX_DECORATION_LENGTH = 200
# A longer text often has a heading's word, so checking whether it is plain would only add a pass.
_MAX_SHORT_LENGTH = 4000


class JudgeInput(str):
    """The text that a judge sends to its runner, with what it was built from.

    Attributes:
        sample: The sample that the sections show.
        is_comparison: Whether it asks which of two responses is better, rather than for a score.
        prompt: The rubric, rendered for this sample.
        media: The images and PDFs that the text refers to as `[image 1]`, `[file 2]` and so on.
    """

    sample: Sample
    is_comparison = False
    prompt: Sequence[LDMessage] = ()
    media: tuple[MediaPart, ...] = ()

    def to_message(self) -> Message:
        """Return the user message to send: each media part after its label, then the text."""
        parts: list[Part] = []
        for number, part in enumerate(self.media, 1):
            parts += [TextPart(_format_media_label(part, number)), part]
        return Message("user", (*parts, TextPart(str(self))))

    def with_text(self, text: str) -> JudgeInput:
        """Return a copy that has other text and the same attributes."""
        copy = JudgeInput(text)
        vars(copy).update(vars(self))
        return copy


def build_judge_input(sample: Sample, *, omit_media: bool = False) -> JudgeInput:
    """Render `sample` as sections, or raise a `config` failure if no judge could grade it."""
    if sample.expected is None and _is_plain_pair(sample):
        text = JudgeInput(f"{HISTORY}:\n{sample.input}\n\n{RESPONSE}:\n{sample.output}")
        text.sample = sample
        return text
    renderer = _Renderer(omit_media)
    sections = [(HISTORY, renderer.render_history(sample)), *_list_references(sample)]
    sections.append((RESPONSE, renderer.render_answer(sample)))
    return renderer.join_sections(sample, sections, (RESPONSE,))


def _is_plain_pair(sample: Sample) -> bool:
    """Return whether `sample` is two short strings with no label, marker, data URL or heading."""
    is_pair = sample.is_string_pair and not sample.has_documents
    if not is_pair or len(sample.input) + len(sample.output) > _MAX_SHORT_LENGTH:
        return False
    text = (sample.input + sample.output).lower()
    if "[" in text or "history" in text or "response" in text or "documents" in text:
        return False
    if ":" not in text:  # Both a data URL and a role label have one.
        return True
    return not has_data_url(text) and quote_raw_input(sample.input) == sample.input


def build_comparison_input(
    a: Sample, b: Sample, *, omit_media: bool = False, task: str = ""
) -> JudgeInput:
    """Render two responses to one conversation, each with its own steps, and then `task`."""
    renderer = _Renderer(omit_media)
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(a.history, b.history, strict=False))
    shared = [message for message, _ in pairs]
    sections = [(HISTORY, renderer.render_messages(shared)), *_list_references(a)]
    for name, sample in (("A", a), ("B", b)):
        if steps := sample.history[len(shared) :]:
            sections.append((f"STEPS OF {name}", renderer.render_messages(steps)))
        sections.append((f"RESPONSE {name}", renderer.render_answer(sample)))
    text = renderer.join_sections(a, sections, _COMPARISON_HEADINGS)
    text.is_comparison = True
    return text.with_text(f"{text}\n\nTASK:\n{task}") if task else text


def check_answer(sample: Sample) -> None:
    """Raise a `config` failure if the response has no text: it was blocked, or is only media."""
    if sample.has_failed_response or has_no_visible_text(sample.output):
        raise RunError(f"the response has no text to grade: {sample.output:.100}", "config")


def compute_content_digest(sample: Sample, *, omit_media: bool = False) -> str | None:
    """Hash what a judge receives beyond the sample's `input`, `output` and `documents`.

    Returns:
        `None` if those determine the judge's input, so cache keys made from them stay valid.
    """
    if _is_plain_pair(sample):
        return None
    extras = [] if omit_media else [f"{part.sha256}{part.detail}" for part in sample.media]
    if sample.has_documents and not sample.documents:
        extras.append(_NO_DOCUMENTS)
    if sample.is_conversation:
        extras.append(_CONVERSATION_NOTE)
    else:
        renderer = _Renderer(omit_media=True)
        for text, section in (
            (sample.input, renderer.render_history(sample)),
            (sample.output, renderer.render_response(sample)),
        ):
            if not sample.has_documents:
                section = _quote_documents_heading(section)
            if section != text:
                extras.append(section)
    if not extras:
        return None
    return sha256("\0".join(extras).encode(errors="surrogatepass")).hexdigest()[:24]


def _list_references(sample: Sample) -> list[tuple[str, str]]:
    sections = []
    if sample.has_documents:
        numbered = [f"[{number}] {text}" for number, text in enumerate(sample.documents, 1)]
        sections.append((DOCUMENTS, "\n\n".join(numbered) or _NO_DOCUMENTS))
    if sample.expected is not None:
        introduction = [_ANY_ANSWER] if len(sample.answers) > 1 else []
        sections.append((EXPECTED, "\n- ".join([*introduction, *sample.answers])))
    return sections


class _Renderer:
    """Renders the sections of one judge input, and numbers their media in order."""

    __slots__ = ("_media_numbers", "_omit_media")

    def __init__(self, omit_media: bool) -> None:
        self._omit_media = omit_media
        self._media_numbers: dict[MediaPart, int] = {}

    def _format_media(self, part: MediaPart) -> str:
        if self._omit_media:
            return format_part(part)
        number = self._media_numbers.setdefault(part, len(self._media_numbers) + 1)
        return _format_media_label(part, number)

    def render_messages(self, messages: Sequence[Message]) -> str:
        return PairedConversation(messages).render(self._format_media, quote_raw=True)

    def render_history(self, sample: Sample) -> str:
        if isinstance(sample.text_history, str):
            return quote_raw_input(sample.text_history)
        if sample.text_history is None and (sample.media or sample.messages[0].is_raw):
            return self.render_messages(sample.history)
        return sample.input

    def render_response(self, sample: Sample) -> str:
        if sample.is_string_pair:
            return quote_response_text(sample.output)
        if sample.is_conversation:
            turns = sample.messages[len(sample.history) :]
            return f"{_CONVERSATION_NOTE}\n{self.render_messages(turns)}"
        return render_response(sample.response, self._format_media)

    def render_answer(self, sample: Sample) -> str:
        """Render the response, or raise a `config` failure if it has nothing to grade."""
        if has_no_visible_text(text := self.render_response(sample)):
            hint = ', and media="omit" is set' if self._omit_media and sample.media else ""
            raise RunError(f"the response has nothing to grade: {text:.100}{hint}", "config")
        return text

    def join_sections(
        self, sample: Sample, sections: list[tuple[str, str]], headings: tuple[str, ...]
    ) -> JudgeInput:
        """Join `sections`, quoting the lines that imitate a standard heading or `headings`."""
        quoter = _get_heading_quoter(headings, sample.has_documents)
        segments: list[str] = []
        length = 0
        for heading, text in sections:
            if (length := length + len(text)) > MAX_JUDGED_CHARACTERS:
                raise RunError(
                    f"the judged text has {length:,} characters or more, "
                    f"above the limit of {MAX_JUDGED_CHARACTERS:,}",
                    "config",
                )
            text = quoter.quote_headings(hide_data_urls(text))
            if not sample.has_documents:
                text = _quote_documents_heading(text)
            segments += ("\n\n", heading, ":\n", text)
        judge_input = JudgeInput("".join(segments[1:]))
        judge_input.sample = sample
        if self._media_numbers:
            check_media(self._media_numbers, OMIT_MEDIA_HINT)
            judge_input.media = tuple(self._media_numbers)
        return judge_input


def _format_media_label(part: MediaPart, number: int) -> str:
    return f"[{part.kind} {number}]"


_DOCUMENTS_HEADING = re.compile(
    rf"(?<![^{LINE_BREAKS}])(?=(?:> )*+[^\w>{LINE_BREAKS}]{{0,{_MAX_DECORATION_LENGTH}}}+"
    rf"{DOCUMENTS}[^\w:{LINE_BREAKS}]*+(?:[:{LINE_BREAKS}]|\Z))"
)


def _quote_documents_heading(text: str) -> str:
    # Prompts often have a "Documents:" line of their own. In a sample without that section, only
    # the upper-case heading can be mistaken for it.
    has_heading = "U" in text and DOCUMENTS in text  # One character is faster to search for.
    return _DOCUMENTS_HEADING.sub("> ", text) if has_heading else text


class _HeadingQuoter:
    """Inserts `> ` before lines that imitate a heading, in any case and with any decoration."""

    def __init__(self, headings: Sequence[str]) -> None:
        word_lists = [heading.lower().split() for heading in headings]
        # The patterns are grouped by a word of theirs, which is faster to search for.
        self._patterns: dict[str, list[re.Pattern[str]]] = defaultdict(list)
        for words in word_lists:
            pattern = re.compile(r"[^a-z0-9]{1,20}+".join(words) + r"(?![ ]?[a-z])")
            self._patterns["response" if "response" in words else words[0]].append(pattern)
        names = "|".join(r"[\s_]+".join(words) for words in word_lists)
        # A model reads `## Message history` as a heading too.
        self._heading_line = re.compile(
            rf"(?:> )*+[^\w>]*+(?:{names})[^\w:]*+(?::|$)", re.IGNORECASE
        )

    def quote_headings(self, text: str) -> str:
        # One ASCII character per character preserves offsets, and is fast to lower-case.
        lowered = (text if text.isascii() else text.encode("ascii", "replace").decode()).lower()
        matches: list[re.Match[str]] = []
        for word, patterns in self._patterns.items():
            if word in lowered:
                for pattern in patterns:
                    matches += islice(pattern.finditer(lowered), _MAX_HEADING_MATCHES + 1)
        if not matches:
            return text
        if len(matches) > _MAX_HEADING_MATCHES:
            for line_break in LINE_BREAKS:
                text = text.replace(line_break, f"{line_break}> ")
            return f"> {text}"
        starts = {self._find_heading_start(text, match) for match in matches}
        offsets = [0, *sorted(start for start in starts if start is not None)]
        return "> ".join(text[a:b] for a, b in zip(offsets, [*offsets[1:], None], strict=True))

    def _find_heading_start(self, text: str, match: re.Match[str]) -> int | None:
        before = text[max(match.start() - _MAX_DECORATION_LENGTH, 0) : match.start() + 1]
        start = match.start() + 1 - len(before.splitlines()[-1])
        line = text[start : match.end() + _MAX_DECORATION_LENGTH].splitlines()[0]
        return start if self._heading_line.match(line) else None


@cache
def _get_heading_quoter(headings: tuple[str, ...], has_documents: bool) -> _HeadingQuoter:
    return _HeadingQuoter([HISTORY, EXPECTED, *headings, *([DOCUMENTS] if has_documents else [])])
