"""Formatting of timestamps, durations and untrusted text for display."""

import math
import re
from datetime import datetime, tzinfo

MINUTE_SECONDS, HOUR_SECONDS, DAY_SECONDS = 60, 3600, 86400
UNIT_SECONDS = {"d": DAY_SECONDS, "h": HOUR_SECONDS, "m": MINUTE_SECONDS, "s": 1}
UTF_16_BOMS = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}
# Maps a duration threshold to the rounding step above it, both in seconds.
_ROUNDING_STEPS = {DAY_SECONDS: 3600, 3600: 600, 600: 300, 60: 60}
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_unprintable(text: str) -> str:
    """Escape each character in `text` that could control a terminal or break a line."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_lines(text: str) -> str:
    """Apply `escape_unprintable` to each line of `text`."""
    return "\n".join(map(escape_unprintable, text.split("\n")))


def convert_to_utf8(data: bytes) -> bytes:
    """Convert `data` to UTF-8 if it has a UTF-16 byte order mark, as Windows PowerShell's files do."""
    return data.decode("utf-16", "replace").encode() if data[:2] in UTF_16_BOMS else data


def remove_whitespace(text: str) -> str:
    """Remove all whitespace from `text`, so that comparisons ignore line wrapping."""
    return "".join(text.split())


def format_duration(seconds: float) -> str:
    """Format `seconds` with at most two units, such as "2h 5m"."""
    whole_seconds = max(0, math.ceil(seconds))
    if whole_seconds < 60:
        return f"{whole_seconds}s"
    hours, minutes = divmod(whole_seconds // 60, 60)
    if hours >= 24:
        return f"{hours // 24}d {hours % 24}h"
    return f"{hours}h {minutes}m" if hours else f"{minutes}m"


def format_age(seconds: float) -> str:
    """Format the age of something that happened `seconds` ago, such as "2 minutes ago"."""
    for unit, unit_seconds in (("day", DAY_SECONDS), ("hour", 3600), ("minute", 60)):
        if (count := int(seconds // unit_seconds)) > 0:
            return f"{count} {unit}{'s' * (count > 1)} ago"
    return "just now"


def format_rounded_duration(seconds: float) -> str:
    """Format `seconds` with coarse rounding, so that a countdown is rarely redrawn."""
    return format_duration(round(seconds / _get_rounding_step(seconds)) * _get_rounding_step(seconds))


def get_seconds_until_rounding_changes(seconds: float) -> float:
    """Return the delay until a countdown at `seconds` rounds differently or switches to a smaller rounding step."""
    threshold_delays = [seconds - threshold for threshold in _ROUNDING_STEPS if seconds > threshold]
    return min([(seconds + _get_rounding_step(seconds) / 2) % _get_rounding_step(seconds), *threshold_delays])


def _get_rounding_step(seconds: float) -> int:
    return next((step for threshold, step in _ROUNDING_STEPS.items() if seconds > threshold), 5)


def format_iso_time(timestamp: float, zone: tzinfo | None) -> str:
    """Format `timestamp` (Unix time) as ISO 8601 in `zone`, or in the system's time zone if `zone` is None."""
    return datetime.fromtimestamp(timestamp, zone).astimezone(zone).isoformat(timespec="seconds")


def format_short_time(timestamp: float, now: float, zone: tzinfo | None) -> str:
    """Format `timestamp` as a time of day in `zone`, adding the weekday or date if it is not on the day of `now`."""
    local_time = datetime.fromtimestamp(timestamp, zone)
    if local_time.date() == datetime.fromtimestamp(now, zone).date():
        return f"{local_time:%H:%M}"
    return f"{local_time:%a %H:%M}" if abs(timestamp - now) < 6 * DAY_SECONDS else f"{local_time:%a %d %b %H:%M}"
