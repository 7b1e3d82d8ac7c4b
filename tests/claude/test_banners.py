from datetime import UTC, datetime
from zoneinfo import ZoneInfo, available_timezones

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from claude_restarter.claude.banners import parse_banner
from support.screens import build_banner_capture, take_snapshot

ZONES = sorted(available_timezones() - {"localtime", "Factory"})
DAY_SECONDS = 86400


def parse_timestamp(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("now", "suffix", "reset"),
    [
        ("2027-02-10T10:00Z", "session limit · resets 8am (UTC)", "2027-02-10T08:00Z"),
        ("2027-02-10T10:00Z", "limit · resets 8am (UTC)", "2027-02-11T08:00Z"),
        ("2027-02-10T10:40Z", "weekly limit · resets 10am (UTC)", "2027-02-11T10:00Z"),
        ("2028-01-01T00:10Z", "weekly limit · resets Dec 31, 11:55pm (UTC)", "2027-12-31T23:55Z"),
        ("2028-02-27T00:00Z", "weekly limit · resets Feb 29, 7am (UTC)", "2028-02-29T07:00Z"),
        ("2027-02-10T10:00Z", "weekly limit · resets 14 Feb at 19:30 (Europe/Kiev)", "2027-02-14T17:30Z"),
        ("2027-02-10T10:00Z", "weekly limit · resets Feb 14", "2027-02-14T00:00Z"),
        ("2027-02-10T10:00Z", "weekly limit · resets Wednesday at 9am", "2027-02-17T09:00Z"),
        ("2027-02-10T10:00Z", "limit · resets tomorrow at 11 a.m.", "2027-02-11T11:00Z"),
        ("2027-02-10T10:00Z", "limit · resets at midnight (UTC+5:30)", "2027-02-10T18:30Z"),
        ("2027-02-10T10:00Z", "limit · resets 3pm PST", "2027-02-10T23:00Z"),
        ("2027-02-10T10:00Z", "limit · resets 2027-02-11T09:00:00+01:00", "2027-02-11T08:00Z"),
        ("2027-02-10T10:00Z", "limit · resets in 2 days, 3 hours and 5 min", "2027-02-12T13:05Z"),
        ("2027-02-10T10:00Z", "limit · try again in an hour", "2027-02-10T11:00Z"),
        ("2027-03-14T05:00Z", "limit · resets 2:30am (America/New_York)", "2027-03-14T07:30Z"),
        ("2027-10-30T23:00Z", "limit · resets 1:30am (Europe/Dublin)", "2027-10-31T01:30Z"),
        ("2027-02-10T10:00Z", "limit · resets 3pm (../../etc/passwd)", "2027-02-10T15:00Z"),
        ("2027-02-10T10:40Z", "Mythos 2 limit · resets 10am (UTC)", "2027-02-11T10:00Z"),
        ("2027-02-10T10:40Z", "Opus 5-hour limit · resets 10am (UTC)", "2027-02-10T10:00Z"),
        ("2027-02-10T10:00Z", "limit · Retry-After: 120", "2027-02-10T10:02Z"),
        ("2027-02-10T10:00Z", "limit · resets Feb 31, 3pm", None),
        ("2027-02-10T10:00Z", "limit · resets in 999999 days", None),
        ("2027-02-10T10:00Z", "limit · resets monthly", None),
    ],
)
def test_reset_time_is_parsed(now, suffix, reset):
    assert parse_banner(f"You've hit your {suffix}", parse_timestamp(now), UTC).resets_at == (
        reset and parse_timestamp(reset)
    )


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("API Error: Rate limit reached", "error"),
        ("API Error: 503 upstream connect error", "error"),
        ("API Error: Response stalled mid-stream. The response above may be incomplete.", "error"),
        ("API Error: 400 due to tool use concurrency issues.", "needs-user"),
        ("API Error: Unable to connect to API: SSL certificate has expired", "needs-user"),
        ("API Error: 400 You have reached your specified API usage limits.", "limit"),
        ("Not logged in · Please run /login", "needs-user"),
        ("Approaching usage limit · resets at 3pm", None),
        ("The disk limit reached 90%", None),
    ],
)
def test_banner_is_classified_by_kind(text, kind):
    stop = parse_banner(text, 0, UTC)
    assert (stop and stop.kind) == kind


@settings(max_examples=500)
@given(st.sampled_from(ZONES), st.integers(29_000_000, 35_000_000), st.integers(1, 8 * 1440), st.integers(24, 94))
def test_formatted_reset_time_round_trips(name, minute, minutes_ahead, width):
    zone, now, reset = ZoneInfo(name), minute * 60, (minute + minutes_ahead) * 60
    local_reset = datetime.fromtimestamp(reset, zone)
    minutes = f":{local_reset:%M}" if local_reset.minute else ""
    text = f"{local_reset.hour % 12 or 12}{minutes}{'ap'[local_reset.hour // 12]}m ({name})"
    if reset - now > DAY_SECONDS - 2 * 3600:
        year = "" if local_reset.year == datetime.fromtimestamp(now, zone).year else f"{local_reset.year}, "
        text = f"{local_reset:%b} {local_reset.day}, {year}{text}"
    stop = take_snapshot(build_banner_capture(f"You've hit your weekly limit · resets {text}", width), now).stop
    assert stop.resets_at == max(reset, local_reset.replace(fold=1).timestamp())


TOKENS = [
    "resets",
    "at",
    "in",
    "Feb",
    "29",
    "0",
    "99",
    ":",
    "pm",
    "(",
    ")",
    "UTC",
    "+",
    "Mon",
    "|",
    "h",
    "0000-00-00",
    "٣",
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*TOKENS, " ", " ", " "]) | st.text(max_size=3), max_size=14))
def test_limit_with_arbitrary_suffix_is_still_limit(tokens):
    stop = parse_banner(f"You've hit your limit · resets {''.join(tokens)}", 1.8e9, UTC)
    assert stop.kind == "limit"
    assert stop.resets_at is None or abs(stop.resets_at - 1.8e9) < 400 * DAY_SECONDS
