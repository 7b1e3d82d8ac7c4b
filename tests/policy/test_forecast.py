"""Window summaries, forecasts and shares."""

from copy import replace

import pytest

from claude_restarter.claude.usage import Reading, Window, WindowKind
from claude_restarter.policy.forecast import WindowUsage, compute_shares, divide_cost, merge_shares, summarize_windows

HOUR = 3600
RESETS_AT = 5 * HOUR


def build_reading(at, percent, resets_at=RESETS_AT, conversation_id="a", cost_usd=1, kind=WindowKind.FIVE_HOUR):
    return Reading(at, conversation_id, "/work", None, cost_usd, (Window(kind, percent, resets_at),))


def summarize_samples(samples, now=None):
    (window,) = summarize_windows([build_reading(*sample) for sample in samples], now or samples[-1][0])
    return window


def compute_percents(readings, now):
    shares = compute_shares(readings, summarize_windows(readings, now), now)
    return [(share.reading.conversation_id, share.percent) for share in shares]


def test_each_kind_has_its_own_latest_reading():
    readings = [build_reading(1, 17, 90 * HOUR, kind=WindowKind.SEVEN_DAY), build_reading(2, 40), build_reading(3, 42)]
    assert summarize_windows(readings, 10) == (
        WindowUsage(WindowKind.FIVE_HOUR, 42, RESETS_AT, observed_at=3),
        WindowUsage(WindowKind.SEVEN_DAY, 17, 90 * HOUR, observed_at=1),
    )


def test_readings_without_windows_give_no_summary():
    assert summarize_windows([Reading(1, "a", "/work", None, 1, ())], 10) == ()


@pytest.mark.parametrize(
    ("samples", "now", "expected_time"),
    [
        pytest.param([(0, 10), (600, 20), (1200, 30)], 1200, 5400, id="constant rate"),
        pytest.param([(0, 10), (600, 20), (1200, 30)], 2400, 10800, id="idle time lowers the rate"),
        pytest.param([(0, 0), (5000, 50), (5600, 60), (6200, 70)], 6200, 8000, id="old reading is ignored"),
        pytest.param([(0, 90), (5, 100), (9, 100)], 600, 5, id="already full"),
        pytest.param([(0, 10), (1200, 30)], 1200, None, id="two readings"),
        pytest.param([(0, 10), (200, 20), (599, 30)], 599, None, id="short span"),
        pytest.param([(0, 10), (600, 10), (1200, 10)], 1200, None, id="no use"),
        pytest.param([(0, 12), (600, 11), (1200, 10)], 1200, None, id="negative rate"),
        pytest.param([(0, 10), (600, 11), (1200, 12)], 1200, None, id="lasts until the reset"),
        pytest.param([(0, 10), (600, 20), (1200, 30)], 2 * HOUR, None, id="no recent reading"),
        pytest.param([(0, 10), (600, 50), (1200, 5), (1800, 60)], 1800, None, id="two readings since a lift"),
    ],
)
def test_forecast(samples, now, expected_time):
    assert summarize_samples(samples, now).exhausted_at == pytest.approx(expected_time)


@pytest.mark.parametrize(("step_seconds", "expected_time"), [(HOUR, 9 * HOUR), (HOUR - 1, None)])
def test_weekly_forecast_needs_two_hours_of_readings(step_seconds, expected_time):
    readings = [
        build_reading(index * step_seconds, 10 + 10 * index, 100 * HOUR, kind=WindowKind.SEVEN_DAY)
        for index in range(3)
    ]
    assert summarize_windows(readings, 2 * HOUR)[0].exhausted_at == pytest.approx(expected_time)


@pytest.mark.parametrize(
    ("samples", "expected_time"),
    [
        pytest.param([(1, 50), (2, 45), (3, 46)], 2, id="drop"),
        pytest.param([(1, 50), (2, 51, RESETS_AT + 61)], 2, id="new window"),
        pytest.param([(1, 90), (2, 50), (3, 10), (4, 11)], 3, id="last of two drops"),
        pytest.param([(1, 50), (2, 46)], None, id="overlapping responses"),
        pytest.param([(1, 50), (2, 51, RESETS_AT + 60)], None, id="reset time jitter"),
    ],
)
def test_lift_detection(samples, expected_time):
    assert summarize_samples(samples).lifted_at == expected_time


def test_late_response_from_previous_window_is_ignored():
    window = summarize_samples([(1, 90), (RESETS_AT + 1, 2, 2 * RESETS_AT), (RESETS_AT + 2, 95)])
    assert (window.used_percent, window.resets_at) == (2, 2 * RESETS_AT)


def test_shares_sum_costs_by_conversation_largest_first():
    costs = [("a", 1), ("b", 2), ("b", 4), ("a", 1), ("idle", 0)]
    readings = [build_reading(at, 10, RESETS_AT, *cost) for at, cost in enumerate(costs)]
    assert compute_percents(readings, 10) == [("b", 75), ("a", 25)]


@pytest.mark.parametrize("previous", [(-10, 5, -5), (1, 90, RESETS_AT)], ids=["previous window", "before a lift"])
def test_shares_exclude_earlier_cost(previous):
    assert compute_percents([build_reading(*previous, "old"), build_reading(5, 10)], 10) == [("a", 100)]


def test_no_shares_without_current_five_hour_window():
    assert compute_percents([build_reading(1, 10)], RESETS_AT) == []
    assert compute_percents([build_reading(1, 10, kind=WindowKind.SEVEN_DAY)], 10) == []


def test_reading_that_repeats_earlier_response_does_not_replace_newer_figures():
    readings = [build_reading(10, 50), replace(build_reading(20, 30), observed_at=5)]
    assert summarize_windows(readings, 30) == (WindowUsage(WindowKind.FIVE_HOUR, 50, RESETS_AT, observed_at=10),)


def test_shares_of_one_session_are_merged_under_its_latest_conversation():
    costs = {"before-clear": 3, "other": 4, "after-clear": 3}
    readings = [Reading(at, key, "/p", None, cost, ()) for at, (key, cost) in enumerate(costs.items())]
    shares = merge_shares(divide_cost(readings), {"before-clear": "c21a", "after-clear": "c21a"})
    assert [(each.reading.conversation_id, each.session_id, each.percent) for each in shares] == [
        ("after-clear", "c21a", 60),
        ("other", None, 40),
    ]
