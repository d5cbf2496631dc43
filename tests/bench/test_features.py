"""Each feature benchmark runs and passes its own assertions. No timing is asserted."""

import asyncio

import anyio
import pytest

from tests.bench.features import commands, load, protocols, runs
from tests.bench.features.meter import Meter, measure_unit_costs
from tests.bench.features.tables import compute_growth
from tests.bench.harness import serve_scripted_model


@pytest.fixture(scope="module")
def base_url():
    with serve_scripted_model() as url:
        yield url


def test_every_feature_case_passes(tmp_path):
    with protocols.serve_chunks() as origin:
        run_features = runs.iter_features({"SQLite": tmp_path / "a.db"})
        for feature in [*run_features, *protocols.iter_features(origin)]:
            anyio.run(feature.run_case, meter := Meter("stream"), min(feature.size, 40))
            assert meter.cpu_seconds, feature.name


def test_every_command_case_passes(tmp_path, base_url):
    assert all(feature.run_case(3) for feature in commands.iter_features(tmp_path, base_url))


@pytest.mark.parametrize("run_load_test", [load.check_no_request_waits, load.measure_slow_reader])
def test_load_test_passes(run_load_test, base_url):
    assert asyncio.run(run_load_test(base_url, "httpx", run_count=20))


def test_growth_distinguishes_quadratic_from_linear_cost():
    linear_costs = measure_unit_costs(lambda size: size, 10)
    quadratic_costs = measure_unit_costs(lambda size: size**2, 10)
    assert compute_growth({"mode": linear_costs}) == 1
    assert compute_growth({"mode": quadratic_costs}) == 10
