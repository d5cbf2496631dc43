from contextlib import suppress

import pytest

from tests.bench.estimator_corpus import count_heuristic_tokens, load_hub_tokenizer
from tests.budgets.billing_server import serve_billing
from tests.conftest import require_installed

REPOSITORIES = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}


@pytest.fixture(scope="session")
def token_counters():
    """Token counting functions by name. All are independent of the estimator."""
    tokenizers = {}
    with suppress(ImportError, OSError):
        tokenizers = {
            name: load_hub_tokenizer(repository) for name, repository in REPOSITORIES.items()
        }
    require_installed(
        tokenizers, "A real tokenizer", "run `make setup` and let this test reach the model hub"
    )
    return tokenizers | {"heuristic": lambda text: round(count_heuristic_tokens(text))}


@pytest.fixture(scope="module")
def billing_server():
    with serve_billing() as server:
        yield server


@pytest.fixture
def account(billing_server, token_counters):
    """A new account on the billing server that counts with SmolLM2's tokenizer."""
    return billing_server.open_account(token_counters["smollm2"])
