"""What an account's readings say of each window: its use, when it will be full, and who has used it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

from msgspec import Struct

from claude_restarter.claude.usage import Reading, Window, WindowKind
from claude_restarter.formatting import DAY_SECONDS

SAME_WINDOW_SECONDS = 60  # The reset time of one window varies by less than this between responses.
MIN_DROP_PERCENT = 5  # Responses that overlap can report a slightly lower use than an earlier one.
MIN_FORECAST_READINGS = 3
# For each window: how far back the rate is measured, and the least time that the readings must span, in seconds.
FORECAST_PERIODS = {WindowKind.FIVE_HOUR: (3600, 600), WindowKind.SEVEN_DAY: (DAY_SECONDS, 7200)}

type _Sample = tuple[float, Window]  # With the Unix time of its response.


class WindowUsage(Struct, frozen=True):
    """The latest figures of a window. Times are Unix times."""

    kind: WindowKind
    used_percent: float
    resets_at: float
    observed_at: float
    lifted_at: float | None = None  # When a reading last showed a new window, or a drop in use.
    exhausted_at: float | None = None  # None if the window will last, or there are too few readings to tell.


class Share(Struct, frozen=True):
    """A conversation's or a session's part of the cost in the current five-hour window. `reading` is its latest."""

    reading: Reading
    cost_usd: float
    percent: float
    session_id: str | None = None


def summarize_windows(readings: Sequence[Reading], now: float) -> tuple[WindowUsage, ...]:
    """Return each window that `readings`, oldest first, report. It may have reset by `now`."""
    samples = [(reading.observed_at or reading.at, window) for reading in readings for window in reading.windows]
    samples.sort(key=lambda sample: sample[0])
    by_kind = ([sample for sample in samples if sample[1].kind is kind] for kind in WindowKind)
    return tuple(_summarize_window(each, now) for each in by_kind if each)


def compute_shares(readings: Sequence[Reading], windows: Sequence[WindowUsage], now: float) -> list[Share]:
    """Return each conversation's share of the current five-hour window, largest first; none if that is unknown."""
    window = next((each for each in windows if each.kind is WindowKind.FIVE_HOUR), None)
    if window is None or window.resets_at <= now:
        return []
    started_at = window.lifted_at or window.resets_at - window.kind.duration_seconds
    return divide_cost([each for each in readings if each.at >= started_at and each.windows and each.cost_usd])


def divide_cost(readings: list[Reading]) -> list[Share]:
    """Return each conversation's share of the cost in `readings`, largest first."""
    costs = defaultdict[str, float](float)
    for reading in readings:
        costs[reading.conversation_id] += reading.cost_usd
    latest = {reading.conversation_id: reading for reading in readings}
    total_usd = sum(costs.values())
    shares = (Share(latest[key], cost_usd, 100 * cost_usd / total_usd) for key, cost_usd in costs.items())
    return sorted(shares, key=lambda share: -share.cost_usd)


def merge_shares(shares: Sequence[Share], session_ids: Mapping[str, str]) -> list[Share]:
    """Return `shares` with one for each session, largest first. `session_ids` has the session of a conversation."""
    merged: dict[str, Share] = {}
    for share in sorted(shares, key=lambda share: share.reading.at):
        session_id = session_ids.get(share.reading.conversation_id)
        earlier = merged.get(key := session_id or share.reading.conversation_id, Share(share.reading, 0, 0))
        cost_usd, percent = earlier.cost_usd + share.cost_usd, earlier.percent + share.percent
        merged[key] = Share(share.reading, cost_usd, percent, session_id)
    return sorted(merged.values(), key=lambda share: -share.cost_usd)


def list_window_samples(readings: Sequence[Reading], current: WindowUsage) -> list[tuple[float, float]]:
    """Return the Unix time and the used percentage of each of `readings` that is of the window `current`, in order."""
    return sorted(
        (reading.observed_at or reading.at, window.used_percent)
        for reading in readings
        for window in reading.windows
        if window.kind is current.kind and abs(window.resets_at - current.resets_at) <= SAME_WINDOW_SECONDS
    )


def _summarize_window(samples: list[_Sample], now: float) -> WindowUsage:
    # A slow response can end after the reset, and still report the previous window.
    samples = [(at, window) for at, window in samples if window.resets_at > at] or samples
    lift_indexes = [index for index, pair in enumerate(pairwise(samples), 1) if _is_lifted(pair[0][1], pair[1][1])]
    samples = samples[max(lift_indexes, default=0) :]
    observed_at, window = samples[-1]
    lifted_at = samples[0][0] if lift_indexes else None
    exhausted_at = _forecast_exhaustion(samples, now)
    return WindowUsage(window.kind, window.used_percent, window.resets_at, observed_at, lifted_at, exhausted_at)


def _is_lifted(previous: Window, current: Window) -> bool:
    is_new_window = abs(current.resets_at - previous.resets_at) > SAME_WINDOW_SECONDS
    return is_new_window or current.used_percent <= previous.used_percent - MIN_DROP_PERCENT


def _forecast_exhaustion(samples: list[_Sample], now: float) -> float | None:
    """Extrapolate the recent rate. The time since the last reading counts as idle, so that a pause lowers the rate."""
    last_at, last = samples[-1]
    if last.used_percent >= 100:
        return next(at for at, window in samples if window.used_percent >= 100)
    lookback_seconds, min_span_seconds = FORECAST_PERIODS[last.kind]
    recent = [sample for sample in samples if sample[0] >= now - lookback_seconds]
    if len(recent) < MIN_FORECAST_READINGS or last_at - recent[0][0] < min_span_seconds:
        return None
    rate = (last.used_percent - recent[0][1].used_percent) / (max(now, last_at) - recent[0][0])
    exhausted_at = now + (100 - last.used_percent) / rate if rate > 0 else last.resets_at
    return exhausted_at if exhausted_at < last.resets_at else None
