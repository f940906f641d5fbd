"""Images and PDFs are read from every format, and reach the judge or fail the evaluation."""

import dataclasses

import pytest
from google.genai import types as gemini
from langchain_core import messages as langchain
from pydantic_ai import messages as pydantic_ai

from ldai import MediaPart, Message, MisuseError, RunError, Sample, TextPart
from ldai._messages.sections import build_judge_input, compute_content_digest
from ldai._messages.types import MAX_MEDIA_BYTES, MAX_MEDIA_COUNT
from tests.messages.fixtures import PDF, PHOTO_QUESTION, PNG
from tests.support.conversations import in_every_form, openai_response

URL = "https://example.com/a"


def build_sample(*parts):
    return Sample([{"role": "user", "content": list(parts)}], "a")


@in_every_form
@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ({"type": "image_url", "image_url": {"url": PNG.data_url}}, PNG),
        ({"type": "image_url", "image_url": URL}, MediaPart("image", url=URL)),
        ({"type": "file", "file": {"file_data": PDF.data_url}}, PDF),
        ({"type": "input_image", "image_url": PNG.data_url}, PNG),
        ({"type": "input_file", "file_data": PDF.base64}, PDF),
        ({"type": "input_file", "file_url": URL}, MediaPart("file", PDF.mime_type, url=URL)),
        ({"type": "image", "source": {"media_type": "image/jpeg", "data": PNG.base64}}, PNG),
        ({"type": "document", "source": {"type": "base64", "data": PDF.base64}}, PDF),
        ({"image": {"format": "png", "source": {"bytes": PNG.data}}}, PNG),
        ({"document": {"format": "pdf", "source": {"bytes": PDF.data}}}, PDF),
        (gemini.Part.from_bytes(data=PNG.data, mime_type="image/png"), PNG),
        ({"type": "document", "mime_type": "application/pdf", "data": PDF.base64}, PDF),
        (langchain.content.create_image_block(base64=PNG.base64, mime_type="image/png"), PNG),
        (pydantic_ai.BinaryContent(PDF.data, media_type="application/pdf"), PDF),
    ],
    ids=range(14),
)
def test_media_is_read_from_each_format(part, expected, form):
    assert build_sample(form(part)).media == (expected,) and expected.is_supported


def test_judge_input_numbers_media_in_order_and_sends_each_file_once():
    screenshot = {"type": "image", "source": {"type": "base64", "data": PNG.base64}}
    history = [
        Message("user", (TextPart("Compare"), PDF, PNG)),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look"}]},
        {"role": "tool", "tool_call_id": "a", "content": [screenshot]},
    ]
    text = build_judge_input(Sample(history, "a"))
    assert "Compare\n[file 1]\n[image 2]\nassistant: [calls look()]\ntool: [image 2]\n" in text
    parts = (TextPart("[file 1]"), PDF, TextPart("[image 2]"), PNG, TextPart(text))
    assert text.to_message() == Message("user", parts)


def test_omitted_media_has_the_text_and_cache_key_of_a_placeholder():
    sample = Sample(PHOTO_QUESTION, "a")
    text = build_judge_input(sample, omit_media=True)
    assert sample.input == "user: What is this?\n[image, not shown]" and sample.input in text
    assert text.media == () and compute_content_digest(sample, omit_media=True) is None


def test_digest_and_size_depend_on_the_media():
    other = MediaPart.from_bytes(PNG.data + bytes(1000))
    first, second = build_sample(PNG), build_sample(other)
    assert first.input == second.input and first != second
    assert len({None, compute_content_digest(first), compute_content_digest(second)}) == 3
    assert second.size_bytes - first.size_bytes == 1000


def test_generated_image_is_judged_unless_media_is_omitted():
    sample = Sample(
        "Draw", openai_response({"type": "image_generation_call", "result": PNG.base64})
    )
    assert build_judge_input(sample).media == (PNG,)
    with pytest.raises(RunError, match="nothing to grade"):
        build_judge_input(sample, omit_media=True)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([{"type": "input_audio", "input_audio": {"data": "AAAA"}}], "audio"),
        ([{"type": "input_image", "file_id": "file-1"}], "image media"),
        ([{"type": "image_url"}], "image media"),
        ([{"type": "image_url", "image_url": "file:///photo.png"}], "http"),
        ([{"type": "image_url", "image_url": "data:image/png;base64,???"}], "image/png"),
        ([MediaPart.from_bytes(b"<svg/>", "image/svg+xml")], "image/svg"),
        ([dataclasses.replace(PNG, data=bytes(MAX_MEDIA_BYTES + 1))], "20,000,001 bytes"),
        ([MediaPart.from_url(f"{URL}{n}") for n in range(MAX_MEDIA_COUNT + 1)], "count is 101"),
    ],
    ids=range(8),
)
def test_media_that_cannot_be_sent_is_a_config_failure(parts, message):
    with pytest.raises(RunError, match=f'{message}.*media="omit"') as raised:
        build_judge_input(build_sample(*parts))
    assert raised.value.cause == "config"
    assert "not shown]" in build_judge_input(build_sample(*parts), omit_media=True)


def test_raw_message_does_not_hide_its_media():
    sample = Sample([Message("user", (TextPart("q"), PNG), is_raw=True)], "a")
    assert build_judge_input(sample).media == (PNG,)


@pytest.mark.parametrize("parts", ["q", ["q"], [TextPart(5)], [MediaPart("image", data="AAAA")]])
def test_message_with_invalid_parts_raises_misuse_error(parts):
    with pytest.raises(MisuseError, match=r"Message\.parts"):
        Sample([Message("user", parts)], "a")


def test_text_file_is_read_as_text():
    sample = build_sample(gemini.Part.from_bytes(data=b"a,b", mime_type="text/csv"))
    assert (sample.input, sample.media) == ("user: [document]\na,b", ())
