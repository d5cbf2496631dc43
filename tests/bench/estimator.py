"""Measure the estimator on held-out text and recorded requests.

    python -m tests.bench.estimator DIR

DIR is described in estimator_corpus.py. Needs sentencepiece, tiktoken and tokenizers.
"""

import random
import sys
import time
import timeit
from collections import defaultdict
from pathlib import Path
from statistics import median

from agentloop.kernel.budget.sampling import Sample
from agentloop.kernel.tokens.text import estimate_text
from tests.bench import estimator_corpus as corpus
from tests.bench import estimator_records as records

KNOWN_MODEL, UNKNOWN_MODEL = "openai:gpt-4o", "local:unknown"
REPORTED_PAIRS = (
    (KNOWN_MODEL, "o200k"),
    ("local:smollm2", "smollm2"),
    (UNKNOWN_MODEL, "smollm2"),
    (UNKNOWN_MODEL, "gpt2"),
)


def measure_text_accuracy(package_directory):
    token_counters = corpus.load_tokenizers(package_directory)
    token_counters["heuristic"] = corpus.count_heuristic_tokens
    samples_by_kind = defaultdict(list)
    for kind, text in corpus.iter_samples(package_directory, held_out=True):
        counts = {name: count_tokens(text) for name, count_tokens in token_counters.items()}
        samples_by_kind[kind].append((text, counts))
    print("Median upper bound / real count for texts of 1,000 bytes or more, for", *REPORTED_PAIRS)
    print("Then: samples, samples above the upper bound, minimum ratio, median estimate error")
    for kind, samples in samples_by_kind.items():
        long_samples = [(text, counts) for text, counts in samples if len(text.encode()) >= 999]
        median_ratios = [
            median(
                estimate_text(text, model).high / counts[tokenizer] for text, counts in long_samples
            )
            for model, tokenizer in REPORTED_PAIRS
        ]
        min_ratios = [compute_min_bound_ratio(text, counts) for text, counts in samples]
        underestimate_count = sum(ratio < 1 for ratio in min_ratios)
        error = median(
            abs(estimate_text(text, KNOWN_MODEL).likely / counts["o200k"] - 1)
            for text, counts in long_samples
        )
        print(
            f"{kind:15}",
            *[f"{ratio:5.2f}" for ratio in median_ratios],
            f"| {len(min_ratios):4} {underestimate_count:3} {min(min_ratios):.2f} {error:4.0%}",
        )
    print(sum(map(len, samples_by_kind.values())), "samples")


def compute_min_bound_ratio(text, counts):
    """Return the lowest ratio of upper bound to real count, for a known and an unknown model."""
    modern_count = max(
        count for name, count in counts.items() if name not in corpus.LEGACY_TOKENIZERS
    )
    known_size, unknown_size = estimate_text(text, KNOWN_MODEL), estimate_text(text, UNKNOWN_MODEL)
    return min(known_size.high / modern_count, unknown_size.high / max(counts.values()))


def measure_sample_bounds(package_directory, text_count=2000):
    """Measure on texts of 2 to 100 KB: half of a single kind, half a mix of up to five kinds."""
    token_counters, rng = corpus.load_tokenizers(package_directory), random.Random(1)
    documents = {
        kind: texts[1::2] for kind, texts in corpus.load_documents(package_directory).items()
    }
    ratios = []
    for _ in range(text_count):
        size, part_count = round(2000 * 50 ** rng.random()), rng.choice([1, rng.randint(2, 5)])
        part_size, parts = size // part_count, []
        for _ in range(part_count):
            is_synthetic = rng.random() < 0.3
            synthetic = corpus.generate_synthetic_texts(rng, part_size) if is_synthetic else {}
            texts = [*synthetic.values()] or rng.choice([*documents.values()])
            parts.append("\n".join(rng.sample(texts, 1 if synthetic else len(texts)))[:part_size])
        full_text = "\n".join(parts)
        sample = Sample.from_text(full_text, rng.choice([KNOWN_MODEL, UNKNOWN_MODEL]))
        ratios += [
            sample.compute_bound(count_tokens(sample.text)) / count_tokens(full_text)
            for count_tokens in token_counters.values()
        ]
    ratios.sort()
    print(
        f"Sample bound / real count on {text_count} texts with {len(token_counters)} tokenizers:",
        f"minimum {ratios[0]:.2f}, {sum(ratio < 1 for ratio in ratios)} below 1,",
        f"median {median(ratios):.2f}, 99th percentile {ratios[len(ratios) * 99 // 100]:.2f}",
    )


def measure_request_accuracy():
    uncalibrated = [
        (record, record.estimate_size())
        for record in records.load_records(corpus.WIRE_DIRECTORY)
        if record.is_held_out
    ]
    calibrated = [
        (record, record.estimate_size_after(previous))
        for record, previous in records.iter_consecutive_records(corpus.WIRE_DIRECTORY)
    ]
    for label, estimates in ("uncalibrated", uncalibrated), ("calibrated", calibrated):
        errors = sorted(abs(size.likely / record.billed_tokens - 1) for record, size in estimates)
        underestimates = [
            (record.model, record.billed_tokens, size.high)
            for record, size in estimates
            if size.high < record.billed_tokens
        ]
        print(
            f"{label}: {len(estimates)} requests, median error {median(errors):.1%},",
            f"90th percentile {errors[len(errors) * 9 // 10]:.1%}, upper bound too low:",
            underestimates,
        )


def measure_speed():
    texts = corpus.generate_synthetic_texts(random.Random(0), 30_000)
    texts |= {"prose": corpus.topics["types"], "code": Path(corpus.__file__).read_text()}
    for kind in "prose", "code", "base64", "common chinese", "whitespace":
        for size in 60, 10_000, 20_000_000:
            text = (texts[kind] * (1 + size // len(texts[kind])))[:size]
            iterations = 1 + 200_000 // size
            timer = timeit.Timer(
                lambda text=text: estimate_text(text, UNKNOWN_MODEL), timer=time.process_time
            )
            microseconds = min(timer.repeat(3, iterations)) / iterations * 1e6
            per_kilobyte = microseconds / len(text.encode()) * 1e3
            print(f"{kind} of {size:,}: {microseconds:.1f} µs, {per_kilobyte:.1f}/KB")


if __name__ == "__main__":
    measure_text_accuracy(Path(sys.argv[1]))
    measure_sample_bounds(Path(sys.argv[1]))
    measure_request_accuracy()
    measure_speed()
