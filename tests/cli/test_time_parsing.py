"""Parsing the time expression of `--at`."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from claude_restarter.cli.parsing import parse_future_time

ZONE = ZoneInfo("Europe/Berlin")
NOW = datetime(2027, 3, 27, 22, 0, tzinfo=ZONE).timestamp()  # A Saturday. Daylight saving time starts that night.


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3am", "03-28T03:00+02"),
        ("1:30 A.M.", "03-28T01:30+01"),
        ("02:30", "03-28T03:30+02"),
        ("23:15", "03-27T23:15+01"),
        ("11.45pm", "03-27T23:45+01"),
        ("12am", "03-28T00:00+01"),
        ("noon", "03-28T12:00+02"),
        ("tomorrow 23:00", "03-28T23:00+02"),
        ("9am tomorrow", "03-28T09:00+02"),
        ("Mon at 8am", "03-29T08:00+02"),
        ("saturday 9:00", "04-03T09:00+02"),
        ("+2h", "03-28T00:00+01"),
        ("+1h30m", "03-27T23:30+01"),
        ("in 1.5 hours", "03-27T23:30+01"),
        ("+1d", "03-28T23:00+02"),
        ("2027-03-29T07:00", "03-29T07:00+02"),
        ("2027-03-29 07:00:00Z", "03-29T09:00+02"),
    ],
)
def test_time_expression_is_parsed_in_local_zone(text, expected):
    assert parse_future_time(text, NOW, ZONE) == datetime.fromisoformat(f"2027-{expected}").timestamp()


@pytest.mark.parametrize(
    "text",
    ["", "3", "25:00", "13pm", "tomorrow", "soon 3am", "+2", "+31d", "today 9am", "2027-03-01T00:00", "2027-13-01T0"],
)
def test_ambiguous_past_or_distant_time_is_rejected(text):
    with pytest.raises(ValueError, match=r"try 3am|has passed|30 days"):
        parse_future_time(text, NOW, ZONE)
