"""Images and PDFs in all four API formats. The fake checks each body with the vendor's types."""

import base64
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ldai import MediaPart, Message, TextPart
from ldai.providers import request_arguments
from ldai.providers._adapters.media import estimate_media_tokens, read_image_size
from ldai.testing import completion_flag, judge_flag
from tests.providers.helpers import create_judge, reject_if_contains
from tests.support import vendor_types
from tests.support.vendor import reply_with_error
from tests.support.vendor_replies import FakeResponse


def build_png(width=40, height=30, padding=0):
    header = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height)
    return MediaPart.from_bytes(header + bytes(padding))


def build_question(*media):
    return [Message("user", (TextPart("What is this?"), *media))]


IMAGE = build_png()
PDF = MediaPart.from_bytes(b"%PDF-1.7 /Type /Pages /Type /Page /Type/Page", name="a_b.pdf")
IMAGE_URL = MediaPart.from_url("https://example.com/cat.png")
PDF_URL = MediaPart.from_url("https://example.com/terms.pdf")


def build_expected_blocks(format):
    image, pdf = (base64.b64encode(part.data).decode() for part in (IMAGE, PDF))
    image_url = f"data:image/png;base64,{image}"
    file = {"filename": "a_b.pdf", "file_data": f"data:application/pdf;base64,{pdf}"}
    return {
        "chat": [{"type": "image_url", "image_url": {"url": image_url}}, {"type": "file", "file": file}],
        "responses": [{"type": "input_image", "image_url": image_url, "detail": "auto"}, {"type": "input_file", **file}],
        "anthropic": [
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": image}},
            {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": pdf}},
        ],
        "converse": [
            {"image": {"format": "png", "source": {"bytes": image}}},
            {"document": {"format": "pdf", "name": "document 2", "source": {"bytes": pdf}}},
        ],
    }[format]  # fmt: skip


def list_media_blocks(message):
    return [block for block in message["content"] if "text" not in block]


def test_judge_sends_image_and_pdf(make_routed_kit, vendor, format, call):
    judge = create_judge(make_routed_kit(format))
    assert call(judge.evaluate, build_question(IMAGE, PDF), "A cat.").score == 0.75
    assert list_media_blocks(vendor.requests[0].turns[-1]) == build_expected_blocks(format)


def test_managed_model_sends_image_and_pdf(make_routed_kit, vendor, format):
    kit, vendor.default = (
        make_routed_kit(format, {"bot": completion_flag()}),
        FakeResponse("A cat."),
    )
    [question] = build_question(IMAGE, PDF)
    assert kit.ai.create_model("bot", kit.context).run(question).content == "A cat."
    assert list_media_blocks(vendor.requests[0].turns[-1]) == build_expected_blocks(format)


def test_request_arguments_move_assistant_media_to_user_message(kit, format):
    kit.set_flag("bot", completion_flag())
    messages = [Message("user", (PDF,)), Message("assistant", (TextPart("Drawn."), IMAGE))]
    arguments = request_arguments(kit.ai.completion_config("bot", kit.context), format, messages)
    vendor_types.check_request(format, arguments)
    question, answer, attachment = (arguments.get("messages") or arguments["input"])[-3:]
    assert "Drawn." in str(answer) and attachment["role"] == "user"
    assert len(list_media_blocks(question)) == len(list_media_blocks(attachment)) == 1
    if format == "converse":  # boto3 encodes the bytes, and a document needs a text block.
        assert attachment["content"][1]["image"]["source"]["bytes"] == IMAGE.data
        assert "text" in question["content"][1]


@pytest.mark.parametrize("part", [IMAGE_URL, PDF_URL], ids=["image", "pdf"])
def test_url_is_passed_on_if_format_supports_it(make_routed_kit, vendor, format, part):
    result = create_judge(make_routed_kit(format)).evaluate(build_question(part), "a")
    if format == "converse" or (format == "chat" and part.is_pdf):
        assert (result.error_cause, vendor.requests) == ("config", [])
        assert 'media="omit"' in result.error_message
    else:
        assert result.success and part.url in str(list_media_blocks(vendor.requests[0].turns[-1]))


@pytest.mark.parametrize(
    ("format", "media", "limit"),
    [
        ("converse", [build_png(width) for width in range(1, 22)], "20 images"),
        ("converse", [MediaPart.from_bytes(b"%%PDF-%d" % n) for n in range(6)], "5 PDFs"),
        ("converse", [build_png(padding=4_000_000)], "3,932,160 bytes"),
        ("anthropic", [build_png(height=8001)], "8,000 pixels"),
        ("anthropic", [build_png(2001, height) for height in range(1, 22)], "2,000 pixels"),
    ],
)
def test_media_over_limit_fails_before_any_request(make_routed_kit, vendor, format, media, limit):
    result = create_judge(make_routed_kit(format)).evaluate(build_question(*media), "a")
    assert (result.error_cause, vendor.requests) == ("config", [])
    assert limit in result.error_message and 'media="omit"' in result.error_message


@pytest.mark.parametrize(
    ("format", "status", "message"),
    [
        ("chat", 400, "Invalid content type. image_url is only supported by certain models."),
        ("chat", 400, "facebook/opt-125m is not a multimodal model"),
        ("chat", 400, "Unsupported content part type for text-only server: image_url"),
        ("chat", 500, "image input is not supported - hint: you may need to provide the mmproj"),
        ("responses", 404, "No endpoints found that support image input"),
        ("anthropic", 400, "this model does not support image input"),
        ("converse", 400, "This model doesn't support the image content block that you provided."),
    ],
)
def test_text_only_model_is_config_failure(make_routed_kit, vendor, format, status, message):
    vendor.script.append(reply_with_error(message, status))
    kit, question = make_routed_kit(format), build_question(IMAGE)
    result = create_judge(kit).evaluate(question, "a")
    assert (result.error_kind, len(vendor.requests)) == ("config", 1)
    assert 'media="omit"' in result.error_message and message in result.error_message
    assert create_judge(kit, media="omit").evaluate(question, "a").success
    assert IMAGE.base64 not in vendor.requests[1].text


@pytest.mark.parametrize(
    "message",
    [
        "response_format is not supported with images",
        "temperature is not supported by llama-vision with an image. See the documentation.",
    ],
)
def test_other_rejection_of_media_request_falls_back(make_routed_kit, vendor, message):
    vendor.script.append(reply_with_error(message))
    kit = make_routed_kit("chat", {"accuracy": judge_flag(parameters={"temperature": 0})})
    assert create_judge(kit).evaluate(build_question(IMAGE), "a").success


def test_merged_system_message_keeps_media(make_routed_kit, vendor):
    vendor.default = reject_if_contains('"system"', "Developer instruction is not enabled")
    assert create_judge(make_routed_kit("chat")).evaluate(build_question(IMAGE), "a").success
    [message] = vendor.requests[-1].turns
    assert message["content"][0]["text"].startswith("Rate the") and list_media_blocks(message)


def test_recording_key_has_media_hash(make_routed_kit, vendor, tmp_path):
    judge = create_judge(make_routed_kit("chat", cache=tmp_path))
    for image in (IMAGE, build_png(41), IMAGE):
        assert judge.evaluate(build_question(image), "a").success
    text = "".join(path.read_text() for path in tmp_path.iterdir())
    assert len(vendor.requests) == 2 and IMAGE.sha256 in text and IMAGE.base64 not in text


def test_media_is_weighed_by_tokens_and_not_by_bytes(make_routed_kit, vendor):
    headers = {"limit": "30000", "remaining": "5000", "reset": "50s"}
    headers = {f"x-ratelimit-{name}-tokens": value for name, value in headers.items()}
    vendor.script.append(reply_with_error("Bad request.", headers=headers))
    judge = create_judge(make_routed_kit("chat", timeout=10))
    judge.evaluate("q", "a")
    assert judge.evaluate(build_question(build_png(padding=1_000_000)), "a").success
    assert judge.evaluate("word " * 200_000, "a").error_cause == "rate_limit"


def test_token_estimates():
    parts = (build_png(750, 200), build_png(4000, 3000), IMAGE_URL, PDF)
    assert list(map(estimate_media_tokens, parts)) == [201, 1600, 1600, 4000]


IMAGE_HEADERS = [
    build_png(300, 200).data,
    b"GIF89a" + struct.pack("<HH", 300, 200),
    b"\xff\xd8\xff\xe0\0\4ab\xff\xc2\0\x11\x08" + struct.pack(">HH", 200, 300),
    b"RIFF....WEBPVP8 " + bytes(10) + struct.pack("<HH", 300, 200),
    b"RIFF....WEBPVP8L" + bytes(5) + struct.pack("<I", 299 | 199 << 14),
    b"RIFF....WEBPVP8X" + bytes(8) + (299).to_bytes(3, "little") + (199).to_bytes(3, "little"),
]


@pytest.mark.parametrize("header", IMAGE_HEADERS)
def test_image_size_is_read_from_header(header):
    assert read_image_size(MediaPart.from_bytes(header)) == (300, 200)


@given(st.sampled_from(IMAGE_HEADERS), st.integers(0, 30), st.binary(max_size=40))
def test_corrupted_image_has_bounded_estimate(header, length, suffix):
    assert 0 < estimate_media_tokens(MediaPart("image", data=header[:length] + suffix)) <= 1600
