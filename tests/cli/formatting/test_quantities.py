from agentloop.cli.formatting.quantities import format_duration, format_usd


def test_usd_keeps_three_significant_digits_of_small_costs():
    costs = [0, 0.000004, 0.0123456, 0.5, 1234.567]
    assert list(map(format_usd, costs)) == ["$0.00", "$0.000004", "$0.0123", "$0.50", "$1,234.57"]


def test_duration_unit_is_selected_after_rounding():
    durations = [0.0021, 0.9999, 59.99, 3725]
    assert list(map(format_duration, durations)) == ["2 ms", "1.0 s", "1 min 0 s", "1 h 2 min"]
