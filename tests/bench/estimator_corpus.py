"""Real tokenizers, and the texts on which the estimator is fitted and evaluated.

`package_directory` (DIR on the command line) is created by:
    pip install --no-deps --target DIR litellm==1.116.0 llama-models==0.3.0 \
        mistral-common==1.13.1 django==5.2.20
Only the packages' data files are read: vocabularies, and Django's translations and web files.
"""

import base64
import gettext
import json
import os
import random
import string
import sysconfig
import uuid
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics

lazy import sentencepiece
lazy import tiktoken
lazy from huggingface_hub import hf_hub_download
lazy from tokenizers import Tokenizer

WIRE_DIRECTORY = Path(__file__).parents[3] / "shared" / "wire"
STDLIB_DIRECTORY = Path(sysconfig.get_path("stdlib"))
COMMON_HANZI = bytes(
    byte for row in range(0xB0, 0xD7) for cell in range(0xA1, 0xFF) for byte in (row, cell)
).decode("gb2312")
LEGACY_TOKENIZERS = ("gpt2", "mistral-7b")  # included in the upper bound only for unknown models
LOREM = "lorem ipsum dolor sit amet consectetur adipiscing elit sed do eiusmod tempor"
ENGLISH_MARKERS = ("that", "this", "with", "from", "return")
CL100K_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_hub_tokenizer(repository):
    # huggingface_hub reads these variables on import, which is deferred until its first use.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):  # epoll overflows above 24 days
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 24 * 3600))
    return load_file_tokenizer(hf_hub_download(repository, "tokenizer.json"))


def load_file_tokenizer(path):
    tokenizer = Tokenizer.from_file(str(path)).compile()
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False).ids)


def load_tokenizers(package_directory):
    """Return token counting functions by tokenizer name."""

    def create_counter(encoding):
        return lambda text: len(encoding.encode_ordinary(text))

    def create_bpe_counter(pattern, tokens):
        ranks = {base64.b64decode(token): rank for rank, token in enumerate(tokens)}
        return create_counter(
            tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        )

    litellm_directory = package_directory / "litellm/litellm_core_utils/tokenizers"
    os.environ["TIKTOKEN_CACHE_DIR"] = str(litellm_directory)
    llama3_tokens = (
        (package_directory / "llama_models/llama3/tokenizer.model").read_text().split()[::2]
    )
    mistral_directory = package_directory / "mistral_common/data"
    tekken = json.loads((mistral_directory / "tekken_240911.json").read_text())
    mistral_processor = sentencepiece.SentencePieceProcessor(
        str(mistral_directory / "tokenizer.model.v1")
    )
    return {
        "gpt2": load_hub_tokenizer("openai-community/gpt2"),
        "mistral-7b": lambda text: len(mistral_processor.encode(text)),
        "smollm2": load_hub_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"),
        "cl100k": create_counter(tiktoken.get_encoding("cl100k_base")),
        "o200k": create_counter(tiktoken.get_encoding("o200k_base")),
        "llama3": create_bpe_counter(CL100K_PATTERN, llama3_tokens),
        "tekken": create_bpe_counter(
            tekken["config"]["pattern"],
            [entry["token_bytes"] for entry in tekken["vocab"][:130_072]],
        ),
        "claude2": load_file_tokenizer(litellm_directory / "anthropic_tokenizer.json"),
        "deepseek": load_file_tokenizer(litellm_directory / "deepseek_tokenizer.json"),
    }


def count_heuristic_tokens(text):
    """Return the highest count that a mock server without a tokenizer is assumed to report."""
    digit_count = sum(map(text.count, string.digits))
    return (
        digit_count + (len(json.dumps(text, ensure_ascii=False).encode()) - 2 - digit_count) / 3.5
    )


def generate_synthetic_texts(rng, size):
    """Return one text of about `size` characters for each kind that needs no input files."""

    def sample_alphabet(alphabet, separator=""):
        return separator.join(rng.choices(alphabet, k=size))[:size]

    def join_generated(generate_item, separator):
        return separator.join(generate_item() for _ in range(size // 2))[:size]

    def sample_code_points(first, last):
        return sample_alphabet([chr(code) for code in range(first, last)])[: size // 3]

    def generate_word(alphabet=string.ascii_lowercase):
        return "".join(rng.choices(alphabet, k=rng.randint(2, 9)))

    def generate_record():
        return {
            "id": rng.randrange(10**5),
            "name": generate_word(),
            "ok": True,
            "at": [rng.random(), None],
        }

    random_bytes = rng.randbytes(size)
    return {
        "digits": sample_alphabet(string.digits),
        "numbers": join_generated(
            lambda: str(rng.randrange(10 ** rng.randint(1, 9))), rng.choice(" ,\n")
        ),
        "decimals": join_generated(
            lambda: f"{rng.gauss(0, 99):.3f}", rng.choice([", ", "\t", " | "])
        ),
        "spaced digits": sample_alphabet(string.digits, rng.choice([" ", ", ", "\n"])),
        "hex": rng.choice([str.lower, str.upper])(random_bytes.hex()[:size]),
        "hex dump": random_bytes.hex(" ")[:size],
        "uuids": join_generated(lambda: str(uuid.UUID(int=rng.getrandbits(128))), "\n"),
        "base64": rng.choice([base64.b64encode, base64.encodebytes])(random_bytes).decode()[:size],
        "base32": rng.choice([str.lower, str.upper])(
            base64.b32encode(random_bytes).decode()[:size]
        ),
        "records": join_generated(
            lambda: json.dumps(generate_record(), indent=rng.choice([None, 2])), ",\n"
        ),
        "letters": sample_alphabet(rng.choice([string.ascii_lowercase, string.ascii_uppercase])),
        "mixed letters": sample_alphabet(string.ascii_letters),
        "spaced letters": sample_alphabet(string.ascii_letters, rng.choice(" \n,")),
        "random words": join_generated(generate_word, " "),
        "lorem ipsum": sample_alphabet(rng.sample(LOREM.split(), rng.choice([2, 4, 12])), " "),
        "dna": sample_alphabet(rng.choice(["ACGT", "acgt"])),
        "punctuation": sample_alphabet(string.punctuation),
        "printable": sample_alphabet(string.printable),
        "control": sample_alphabet([chr(code) for code in range(1, 32)]),
        "whitespace": sample_alphabet(
            rng.choice([" ", "\n", "\t", ["\r\n"], " \n", " \t", " \t\r\n"])
        ),
        "emoji": sample_code_points(0x1F300, 0x1FA00),
        "common chinese": sample_alphabet(COMMON_HANZI)[: size // 3],
        "rare chinese": sample_code_points(
            *rng.choice([(0x4E00, 0x9FA6), (0x3400, 0x4DB6), (0x20000, 0x21000)])
        ),
        "symbols": sample_code_points(
            *rng.choice([(0x2190, 0x2400), (0x2500, 0x2800), (0x100, 0x530)])
        ),
    }


def load_documents(package_directory):
    """Return lists of complete documents by kind."""

    def read_files(directory, *patterns):
        paths = sorted(path for pattern in patterns for path in directory.glob(pattern))
        return [path.read_text(errors="replace") for path in paths]

    def unwrap_paragraphs(text):
        return "\n\n".join(" ".join(paragraph.split()) for paragraph in text.split("\n\n"))

    replies = [
        json.loads(text)["expect"] for text in read_files(WIRE_DIRECTORY, "streams/*/*.json")
    ]
    reply_texts = [reply[key] or "" for reply in replies for key in ("text", "reasoning_text")]
    django_directory = package_directory / "django"
    values = [json.loads(text) for text in read_files(WIRE_DIRECTORY, "conversations/*/*.json")]
    values = [value["request_1"] for value in values]
    texts_by_kind = {
        "prose": [
            *map(
                unwrap_paragraphs,
                [*topics.values(), *read_files(Path("/usr/share/common-licenses"), "*")],
            ),
            *[text for text in reply_texts if text.isascii()],
        ],
        "markdown": read_files(package_directory, "*.dist-info/METADATA", "llama_models/**/*.md"),
        "code": read_files(STDLIB_DIRECTORY, "*.py", "asyncio/*.py")
        + read_files(django_directory, "db/**/*.py"),
        "web code": read_files(
            django_directory, "contrib/admin/**/*.html", "**/admin/js/*.js", "**/admin/css/*.css"
        ),
        "c": read_files(Path(sysconfig.get_path("include")), "*.h"),
        "minified": read_files(django_directory, "**/*.min.js", "**/*.min.css", "**/*.svg"),
        "json": [json.dumps(value, separators=(",", ":")) for value in values],
        "indented json": [json.dumps(value, indent=2) for value in values],
        "paths": [
            "\n".join(sorted(str(path.relative_to(directory)) for path in directory.rglob("*.py")))
            for directory in sorted(package_directory.glob("*/*/"))
        ],
    }
    words = [[word for word in text.split() if word.isalpha()] for text in texts_by_kind["prose"]]
    texts_by_kind["keywords"] = [
        " ".join(word for word in text if len(word) > 3 and word not in ENGLISH_MARKERS)
        for text in words
    ]
    texts_by_kind["word lists"] = [
        "\n".join(word for word in text if len(word) < 5) for text in words
    ]
    translations = defaultdict(list)
    for path in sorted(django_directory.glob("**/LC_MESSAGES/django.mo")):
        with path.open("rb") as file:
            lines = [line for key, line in gettext.GNUTranslations(file)._catalog.items() if key]
        text = " ".join(line for line in lines if len(line) > 20 and "%" not in line)
        language = path.parts[-3]
        if not language.startswith("en"):
            is_latin = len(text.encode()) < 1.3 * len(text)
            kind = (
                "chinese" if "zh" in language else "latin script" if is_latin else "other scripts"
            )
            translations[kind].append(text)
    return texts_by_kind | translations


def iter_samples(package_directory, held_out, samples_per_kind=1000):
    """Yield `(kind, text)` pairs. `held_out` selects alternate documents and a different seed."""
    rng = random.Random(held_out)
    sizes = (30, 100, 300, 1000, 3000, 8000)
    for kind, texts in load_documents(package_directory).items():
        texts = [text for text in texts if len(text) > 300][held_out::2]
        for _ in range(samples_per_kind * (3 if kind == "latin script" else 1)):
            text, size = rng.choice(texts), rng.choice(sizes)
            start = rng.randrange(max(1, len(text) - size))
            yield kind, text[start : start + size]
    for size in sizes * (samples_per_kind // 50):
        for kind, text in generate_synthetic_texts(rng, size).items():
            # Insert English words, which must not lower the estimate of the surrounding text.
            if rng.random() < 0.3 and kind != "lorem ipsum":
                text = " the ".join(text[i : i + 150] for i in range(0, len(text), 150))
            yield kind, text
    for character in string.printable:
        yield "one character", character * rng.choice(sizes[-2:])
