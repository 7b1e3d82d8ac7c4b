"""How often a pane is observed, and how often its countdown is redrawn."""

from types import SimpleNamespace

import pytest

from claude_restarter.backends import pane
from claude_restarter.formatting import format_rounded_duration, get_seconds_until_rounding_changes

INTERVALS = {"file_seconds": 5, "tty_seconds": 60, "idle_seconds": 600}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(pane, "time", clock)
    return clock


def test_file_change_causes_two_observations(clock):
    schedule, delays = pane.PollSchedule(), []
    clock.now += 100
    schedule.record_changes(has_file_changed=True, has_tty_changed=False)
    for _ in range(3):
        delays.append(round(max(0, schedule.get_delay(**INTERVALS))))
        clock.now += delays[-1]
        schedule.record_observation()
    assert delays == [0, 5, 600]


@pytest.mark.parametrize(("typing_seconds", "expected_times"), [(0, [14]), (100, [65, 114])])
def test_typing_causes_one_observation_per_minute_and_one_afterwards(clock, typing_seconds, expected_times):
    schedule, observation_times = pane.PollSchedule(), []
    for second in range(300):
        if second <= typing_seconds and second % 10 == 0:
            schedule.record_changes(has_file_changed=False, has_tty_changed=True)
        if schedule.get_delay(**INTERVALS) <= 0 and second > 5:
            observation_times.append(second)
        if second == 5 or observation_times[-1:] == [second]:
            schedule.record_observation()
        clock.now += 1
    assert observation_times == expected_times


def test_countdown_is_redrawn_only_when_its_text_changes():
    remaining_seconds, texts = 2 * 86400 - 1.0, []
    while remaining_seconds > 0:
        texts.append(format_rounded_duration(remaining_seconds))
        valid_seconds = get_seconds_until_rounding_changes(remaining_seconds)
        assert format_rounded_duration(remaining_seconds - valid_seconds + 0.005) == texts[-1]
        remaining_seconds -= valid_seconds + 0.01
    assert len(texts) - 4 == len(set(texts)) == 24 + 23 * 6 + 10 + 9 + 13
    assert (texts[0], texts[26], texts[-1]) == ("2d 0h", "23h 50m", "0s")
