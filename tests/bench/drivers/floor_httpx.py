"""The baseline loop on httpx. _httpx.py lists the variants."""

from tests.bench.drivers._baseline import build_baseline_runner
from tests.bench.drivers._httpx import create_post_function
from tests.bench.spec import PromptRunner, Setup


async def build_runner(setup: Setup) -> PromptRunner:
    return build_baseline_runner(setup, create_post_function(setup))
