"""The estimator against real tokenizers, recorded usage, and image and PDF files."""

import random
import struct
import zlib
from statistics import median

import pytest

from agentloop.kernel.budget.sampling import Sample
from agentloop.kernel.tokens.estimator import estimate_request_overhead
from agentloop.kernel.tokens.media import estimate_media
from agentloop.kernel.tokens.text import estimate_text
from agentloop.messages import Media
from agentloop.provider import ToolSchema
from tests.bench import estimator_records as records
from tests.bench.estimator_corpus import generate_synthetic_texts
from tests.budgets.texts import KINDS, generate_text

UNKNOWN_MODEL = "vllm:never-heard-of"
TOKENIZERS_BY_MODEL = {
    UNKNOWN_MODEL: ("gpt2", "smollm2", "heuristic"),
    "openai:gpt-4o": ("smollm2", "heuristic"),
    "llamacpp:SmolLM2-135M": ("smollm2", "heuristic"),
}
OTHER_TEXTS = {
    "german": "Der Hafenmeister führte zwei Bücher, eines für Schiffe und eines fürs Wetter. ",
    "finnish": "Satamakapteeni piti kahta kirjaa, toista laivoille ja toista säälle. ",
    "russian": "Начальник гавани вёл две книги: для кораблей и для погоды. ",
    "japanese": "港長は二冊の帳簿をつけていました。",
    "hindi": "बंदरगाह का मुखिया दो बही रखता था। ",
    "json": '{"ship": "Marta", "berth": 12, "tags": ["late", "salt"], "paid": false},\n',
    "colored log": "\x1b[32mPASSED\x1b[0m tests/test_tide.py::test_neap [ 42%]\n",
}


@pytest.mark.parametrize("size", [10, 200, 5_000, 50_000])
@pytest.mark.parametrize("model", TOKENIZERS_BY_MODEL)
def test_upper_bound_is_never_below_real_count(token_counters, model, size):
    texts = {kind: generate_text(kind, size) for kind in KINDS} | generate_synthetic_texts(
        random.Random(size), size
    )
    texts |= {kind: (line * size)[:size] for kind, line in OTHER_TEXTS.items()}
    underestimates = [
        (kind, tokenizer)
        for kind, sample in texts.items()
        for tokenizer in TOKENIZERS_BY_MODEL[model]
        if estimate_text(sample, model).high < token_counters[tokenizer](sample)
    ]
    assert underestimates == []


@pytest.mark.parametrize("kind", KINDS)
def test_upper_bound_is_within_150_percent_of_highest_count(token_counters, kind):
    sample = generate_text(kind, 20_000)
    for model, tokenizers in TOKENIZERS_BY_MODEL.items():
        highest_count = max(token_counters[tokenizer](sample) for tokenizer in tokenizers)
        assert estimate_text(sample, model).high <= 1.5 * highest_count


@pytest.mark.parametrize("seed", range(40))
def test_sample_gives_tight_upper_bound_for_mixed_text(token_counters, seed):
    rng = random.Random(seed)
    sizes = [round(200 * 200 ** rng.random()) for _ in range(rng.randint(1, 5))]
    full_text = "".join(generate_text(rng.choice(KINDS), size, seed) for size in sizes)
    sample = Sample.from_text(full_text, UNKNOWN_MODEL)
    for count_tokens in token_counters.values():
        assert (
            count_tokens(full_text)
            <= sample.compute_bound(count_tokens(sample.text))
            < 1.5 * count_tokens(full_text)
        )


@pytest.mark.parametrize("sample", ["", " ", "a", "\ud800", "\0", "字", "\n" * 999, "x" * 257])
def test_estimate_never_exceeds_upper_bound(sample):
    for model in (*TOKENIZERS_BY_MODEL, "anthropic:claude-opus-5"):
        estimate, upper_bound = estimate_text(sample, model)
        assert 0 <= estimate <= upper_bound
        assert bool(upper_bound) == bool(sample)


def test_upper_bound_covers_recorded_billed_input(wire):
    # One gateway turns an output schema into a tool, whose hidden prompt the request does not show.
    recorded = [
        record
        for record in records.load_records(wire)
        if "test_snowflake_native_output" not in record.source
    ]
    assert len(recorded) > 400
    underestimated_models = [
        record.model for record in recorded if record.estimate_size().high < record.billed_tokens
    ]
    assert underestimated_models == []
    underestimated_models = [
        record.model
        for record, previous in records.iter_consecutive_records(wire)
        if record.estimate_size_after(previous).high < record.billed_tokens
    ]
    assert underestimated_models == []


def test_calibrated_estimate_has_median_error_within_five_percent(wire):
    errors = [
        abs(record.estimate_size_after(previous).likely / record.billed_tokens - 1)
        for record, previous in records.iter_consecutive_records(wire)
    ]
    assert median(errors) <= 0.05


def test_request_overhead_with_one_tool_is_below_600_tokens():
    add_schema = ToolSchema("add", "Add two numbers.", {"properties": {"a": {"type": "integer"}}})
    assert (
        estimate_request_overhead([], UNKNOWN_MODEL).high
        < estimate_request_overhead([add_schema], UNKNOWN_MODEL).high
        < 600
    )


# The first bytes of images of 3,000 by 2,000 pixels.
IMAGE_HEADERS = {
    "png": "89504e470d0a1a0a0000000d4948445200000bb8000007d00802000000dd",
    "gif": "474946383761b80bd0078000000000000000002c00000000b80bd0074008",
    "jpeg": "ffd8ffe000104a46494600010100000100010000ffc000110807d00bb803",
    "webp lossy": "52494646fe2900005745425056503820f2290000f0f3049d012ab80bd007",
    "webp lossless": "5249464620010000574542505650384c130100002fb7cbf301071011fd0f",
    "webp extended": "52494646282b000057454250565038580a00000010000000b70b00cf0700",
}


@pytest.mark.parametrize("image_format", IMAGE_HEADERS)
def test_large_image_is_estimated_from_its_dimensions(image_format):
    image = Media.from_bytes(
        bytes.fromhex(IMAGE_HEADERS[image_format]), f"image/{image_format.split()[0]}"
    )
    assert 6_000_000 / 28**2 <= estimate_media(image, UNKNOWN_MODEL).high < 9_000
    assert 4_784 <= estimate_media(image, "anthropic:claude-opus-4-7").high < 5_000
    assert estimate_media(image, "openai:gpt-4o-mini").high >= 2_833 + 8 * 5_667


@pytest.mark.parametrize("data", ["not base64!", "iVBORw0KGgo=", "/9j/4AAA", "字"])
def test_unreadable_image_gets_maximum_estimate(data):
    header = bytes.fromhex(IMAGE_HEADERS["png"])[:16] + struct.pack(">II", 60_000, 60_000)
    maximum_size = estimate_media(Media.from_bytes(header, "image/png"), UNKNOWN_MODEL)
    assert estimate_media(Media("image/png", data), UNKNOWN_MODEL).high == maximum_size.high


def test_pdf_page_count_includes_compressed_object_streams():
    def estimate_pdf_tokens(body):
        return estimate_media(
            Media.from_bytes(b"%PDF-1.5\n" + body, "application/pdf"), UNKNOWN_MODEL
        ).high

    page = b"<</Type /Page /Parent 2 0 R>>"
    object_stream = b"<</Type/ObjStm/Filter/FlateDecode>>stream\n%sendstream" % zlib.compress(
        page * 40
    )
    assert (
        estimate_pdf_tokens(b"<</Type /Pages>>" + page)
        == estimate_pdf_tokens(page)
        >= 3_000 + 4_784
    )
    assert estimate_pdf_tokens(page * 2 + object_stream) == 42 * estimate_pdf_tokens(page)
    assert estimate_pdf_tokens(random.Random(0).randbytes(100_000)) >= 50 * estimate_pdf_tokens(
        page
    )
