"""Fit the estimator's tables and write them into agentloop/kernel/tokens/weights.py.

    python -m tests.bench.estimator_fit DIR

DIR is described in estimator_corpus.py. Needs scipy, sentencepiece, tiktoken and tokenizers.
"""

import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from scipy.optimize import lsq_linear, minimize
from scipy.sparse import csr_array

from agentloop.kernel.tokens import weights
from agentloop.kernel.tokens.text import (
    BLOCK_BYTES,
    ENGLISH_WORD,
    classify_byte_pairs,
    compute_bound_adjustment,
)
from tests.bench.estimator_corpus import LEGACY_TOKENIZERS, iter_samples, load_tokenizers

KIND_WEIGHTS = {"prose": 30, "code": 10, "markdown": 5, "json": 10, "base64": 5, "keywords": 10}
MARGIN, REGULARIZATION, UNDERESTIMATE_PENALTY = 1.07, 0.3, 100
PER_BYTE_CELLS = (0xEE, 0xEF, 0xFE)  # inside and between non-ASCII characters


def fit_estimate_table(pairs, token_counts, sample_weights):
    """Fit by least squares on the relative error, with weak regularization toward 0.3."""
    scale = np.sqrt(sample_weights) / token_counts
    rows = np.vstack([pairs * scale[:, None], 0.1 * np.eye(256)])
    targets = np.concatenate([token_counts * scale, np.full(256, 0.03)])
    return lsq_linear(rows, targets, bounds=(0, 2.5), method="bvls").x


def fit_upper_bound_tables(pairs, token_counts, sample_weights, adjustments):
    """Fit two tables that minimize the bound on common text and cover the samples by `MARGIN`.

    Regularization toward 0.4 keeps the cells similar, which limits the error on unseen text.
    """
    size = pairs.sum(1)
    tolerance = np.sqrt(size) * (size < 2000)  # a long sample represents much longer texts
    required = np.minimum(token_counts * MARGIN, np.maximum(token_counts, size))
    required = np.where(adjustments < 0, token_counts, required) - tolerance - adjustments
    bounds = 2 * [
        (1, 1) if cell in PER_BYTE_CELLS else (1, 1.75) if cell % 16 >= 14 else (0.1, 1.25)
        for cell in range(256)
    ]
    required = (
        np.minimum(required, pairs @ [upper_bound for _, upper_bound in bounds]) / token_counts
    )
    ratios = csr_array(pairs / token_counts[:, None])
    cost = (sample_weights * (size > 900)) @ ratios
    regularization = REGULARIZATION * np.sqrt(cost + 0.05)

    def compute_loss(table):
        shortfall = np.maximum(required - ratios @ table, 0)
        value = (
            cost @ table
            + regularization @ (table - 0.4) ** 2
            + UNDERESTIMATE_PENALTY * shortfall @ shortfall
        )
        penalty_gradient = 2 * UNDERESTIMATE_PENALTY * shortfall @ ratios
        return value, cost + 2 * regularization * (table - 0.4) - penalty_gradient

    return minimize(compute_loss, np.ones(512), jac=True, bounds=bounds, options={"maxcor": 40}).x


def count_pairs(text):
    """Return the frequency of each cell of the general table, then of the English table."""
    data = text.encode()
    cells = np.frombuffer(classify_byte_pairs(data), np.uint8).astype(int)
    for start in range(0, len(data), BLOCK_BYTES):
        if ENGLISH_WORD.search(data[start : start + BLOCK_BYTES]):
            cells[start : start + BLOCK_BYTES] += 256
    return np.bincount(cells, minlength=512)


def compute_adjustment(text, includes_legacy):
    return compute_bound_adjustment(text, classify_byte_pairs(text.encode()), includes_legacy) / 100


def write_table(name, table):
    cells = np.rint(table * 100).astype(int).reshape(16, 16)
    rows = "".join(" ".join(f"{cell:3}" for cell in row) + "\n" for row in cells)
    path = Path(weights.__file__)
    pattern = rf'(?s)(\n{name} = _parse_table\("""\n).*?("""\))'
    path.write_text(re.sub(pattern, lambda match: match[1] + rows + match[2], path.read_text()))


def main(package_directory):
    kinds, texts = zip(*iter_samples(package_directory, held_out=False), strict=True)
    token_counters = load_tokenizers(package_directory)
    token_counts = {
        name: np.array([count_tokens(text) for text in texts])
        for name, count_tokens in token_counters.items()
    }
    pairs = np.array([count_pairs(text) for text in texts])
    samples_per_kind = Counter(kinds)
    sample_weights = np.array(
        [KIND_WEIGHTS.get(kind, 0.5) / samples_per_kind[kind] for kind in kinds]
    )
    is_synthetic = np.isin(kinds, ["common chinese", "rare chinese", "symbols", "control"])
    combined_pairs = pairs[:, :256] + pairs[:, 256:]
    write_table(
        "ESTIMATE_WEIGHTS",
        fit_estimate_table(
            combined_pairs, token_counts["o200k"], np.where(is_synthetic, 1e-6, sample_weights)
        ),
    )

    # Each sample appears twice: with the highest count for a known model, and for an unknown one.
    known_model_counts = np.max(
        [counts for name, counts in token_counts.items() if name not in LEGACY_TOKENIZERS], axis=0
    )
    tables = fit_upper_bound_tables(
        np.vstack([pairs, pairs]),
        np.concatenate([known_model_counts, np.max(list(token_counts.values()), axis=0)]),
        np.concatenate([sample_weights, 0 * sample_weights]),
        np.array(
            [
                compute_adjustment(text, includes_legacy)
                for includes_legacy in (False, True)
                for text in texts
            ]
        ),
    )
    write_table("BOUND_WEIGHTS", tables[:256])
    write_table("ENGLISH_BOUND_WEIGHTS", tables[256:])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
