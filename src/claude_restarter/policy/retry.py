"""When a stop is retried, and for how long. Each kind of stop has a row in `BACKOFFS`."""

import math
import random
from collections.abc import Sequence
from copy import replace

from msgspec import Struct

from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.claude.stops import WINDOW_SECONDS, Stop, StopCause, StopKind
from claude_restarter.claude.usage import WindowKind
from claude_restarter.config import Config
from claude_restarter.formatting import DAY_SECONDS, HOUR_SECONDS, MINUTE_SECONDS
from claude_restarter.policy.forecast import MIN_DROP_PERCENT, WindowUsage
from claude_restarter.policy.observation import HEADLESS_KINDS, BackendKind, Observation
from claude_restarter.policy.reasons import Reason
from claude_restarter.policy.state import PendingResume, PolicyState, Scheduled

SETTLE_SECONDS = 2  # The limit menu opens shortly after its banner, and must not receive our keys.
RESET_TOLERANCE_SECONDS = 60  # The screen omits the seconds.
AUTO_CONTINUE_GRACE_SECONDS = 3 * MINUTE_SECONDS
AUTO_CONTINUE_LEAD_SECONDS = 3 * MINUTE_SECONDS  # Until this long before the reset, the user can still cancel with Esc.
UNTRACKED_RETRY_SECONDS = 2 * MINUTE_SECONDS
MAX_PRINT_WAIT_SECONDS = 8 * DAY_SECONDS
WINDOWS_BY_CAUSE = {
    StopCause.FIVE_HOUR_LIMIT: WindowKind.FIVE_HOUR,
    StopCause.SESSION_LIMIT: WindowKind.FIVE_HOUR,
    StopCause.WEEKLY_LIMIT: WindowKind.SEVEN_DAY,
}
INTERRUPTED_MESSAGE = "Continue where you left off. The previous turn was interrupted before it finished."


class Backoff(Struct, frozen=True):
    """An exponential backoff. `jitter` is a fraction of the delay, and the other fields are in seconds."""

    initial_delay: float
    max_delay: float | None  # None means `fallbackWaitHours`.
    timeout: float  # How long attempts may keep failing, excluding system suspend.
    jitter: float = 0


BACKOFFS = {
    StopKind.LIMIT: Backoff(
        initial_delay=30 * MINUTE_SECONDS, max_delay=None, timeout=32 * DAY_SECONDS
    ),  # With no reset time.
    StopKind.ERROR: Backoff(initial_delay=30, max_delay=5 * MINUTE_SECONDS, timeout=2 * HOUR_SECONDS, jitter=0.2),
    StopKind.INTERRUPTED: Backoff(initial_delay=SETTLE_SECONDS, max_delay=MINUTE_SECONDS, timeout=2 * HOUR_SECONDS),
    StopKind.NEEDS_USER: Backoff(initial_delay=DAY_SECONDS, max_delay=DAY_SECONDS, timeout=0),
}
LATE_RESET_BACKOFF = Backoff(initial_delay=30, max_delay=30 * MINUTE_SECONDS, timeout=2 * DAY_SECONDS)


def get_due_time(resume: PendingResume, observation: Observation, config: Config, seed: int) -> float:
    """Return the Unix time of the next attempt for `resume`. `seed` determines the jitter."""
    if is_limit_lifted(resume, observation.shared.quota.windows):
        return resume.observed_at + SETTLE_SECONDS
    return _get_scheduled_time(resume, observation, config, seed)


def get_first_retry_time(stop: Stop, windows: Sequence[WindowUsage], config: Config) -> float:
    """Return the Unix time from which a message is worth trying, for a `stop` that no resume tracks."""
    if is_limit_lifted(PendingResume(stop, Scheduled(), stop.at, stop.at), windows):
        return stop.at
    if stop.resets_at and stop.resets_at > stop.at:
        return stop.resets_at + config.margin_seconds
    is_open_ended = stop.kind is StopKind.LIMIT and stop.resets_at is None
    return stop.at + (BACKOFFS[StopKind.LIMIT].initial_delay if is_open_ended else UNTRACKED_RETRY_SECONDS)


def is_limit_lifted(resume: PendingResume, windows: Sequence[WindowUsage]) -> bool:
    """Return whether a reading after the stop shows room in its window. After a refusal, only a further change does."""
    stop = resume.stop
    window = next((each for each in windows if each.kind is WINDOWS_BY_CAUSE.get(stop.cause)), None)
    if window is None or window.observed_at <= stop.at + SETTLE_SECONDS or window.used_percent >= 100:
        return False
    has_changed = window.lifted_at is not None and window.lifted_at > stop.at
    return has_changed or (not resume.was_refused and window.used_percent <= 100 - MIN_DROP_PERCENT)


def _get_scheduled_time(resume: PendingResume, observation: Observation, config: Config, seed: int) -> float:
    resets_at, attempt_count = resume.stop.resets_at, resume.attempt_count
    is_prompting = observation.snapshot.auto_continue is AutoContinueState.ASKS
    if resume.stop.kind is not StopKind.LIMIT or (resets_at is None and not is_prompting):
        retry_at = resume.observed_at + _get_delay(BACKOFFS[resume.stop.kind], attempt_count, config, seed)
        return min(max(retry_at, resets_at or 0), _get_window_end(resume) + config.margin_seconds)
    delay = _get_delay(LATE_RESET_BACKOFF, attempt_count - 1, config, seed) if attempt_count else SETTLE_SECONDS
    if resets_at is None or is_prompting or (attempt_count and resets_at <= resume.observed_at):
        return resume.observed_at + delay
    grace_seconds = AUTO_CONTINUE_GRACE_SECONDS if prefers_auto_continue(observation, config) else 0
    return max(resets_at + max(config.margin_seconds, grace_seconds), resume.observed_at + delay)


def _get_delay(backoff: Backoff, exponent: int, config: Config, seed: int) -> float:
    max_delay = backoff.max_delay or config.fallback_wait_hours * HOUR_SECONDS
    delay = min(backoff.initial_delay * 2.0 ** min(exponent, 40), max_delay / (1 + backoff.jitter))
    return delay * (1 + backoff.jitter * random.Random(seed + exponent).random())


def _get_window_end(resume: PendingResume) -> float:
    """Return the latest end of the limit's window (Unix time); infinity if it has none or an attempt followed it."""
    window_end = resume.failing_since + WINDOW_SECONDS.get(resume.stop.cause, math.inf)
    return window_end if resume.observed_at < window_end else math.inf


def escalate_throttling(stop: Stop) -> Stop:
    """Return `stop` as a limit with no reset time if it is throttling, and unchanged otherwise."""
    is_throttled = stop.cause is StopCause.THROTTLED
    return replace(stop, cause=StopCause.PERSISTENT_THROTTLING, resets_at=None) if is_throttled else stop


def prefers_auto_continue(observation: Observation, config: Config) -> bool:
    """Return whether a countdown is running and may finish. In a pane, it is stopped for a custom message."""
    has_custom_message = config.retry_message != Config().retry_message
    is_overridden = has_custom_message and observation.backend_kind is not BackendKind.PLUGIN
    return observation.snapshot.auto_continue is AutoContinueState.COUNTING and not is_overridden


def get_exhaustion_reason(resume: PendingResume, limit_count: int, config: Config) -> Reason | None:
    """Return why `resume` gets no further attempt after `limit_count` limits; None if it gets one."""
    stop = resume.stop
    if stop.kind is StopKind.NEEDS_USER:
        return Reason.NOT_RETRYABLE
    if stop.kind is StopKind.LIMIT and limit_count >= config.max_retries:
        return Reason.MAX_RETRIES
    backoff = LATE_RESET_BACKOFF if stop.kind is StopKind.LIMIT and stop.resets_at else BACKOFFS[stop.kind]
    has_timed_out = resume.attempt_count and resume.observed_at - resume.failing_since >= backoff.timeout
    return Reason.RETRY_TIMEOUT if has_timed_out else None


def should_track_stop(state: PolicyState, observation: Observation, stop: Stop, now: float) -> bool:
    """Return whether `stop` gets a pending resume. A script should fail fast on some stops; only `run` persists."""
    if observation.backend_kind in HEADLESS_KINDS and stop.kind is StopKind.NEEDS_USER:
        return False
    has_connected = stop.cause is not StopCause.NO_CONNECTION or observation.snapshot.is_answered or state.is_unattended
    is_reset_too_late = stop.resets_at is not None and stop.resets_at - now > MAX_PRINT_WAIT_SECONDS
    return observation.backend_kind is not BackendKind.PRINT or (has_connected and not is_reset_too_late)


def is_same_stop(first: Stop, second: Stop) -> bool:
    """Return whether `first` and `second`, possibly observed by different instances, are the same stop."""
    if first.is_recorded and second.is_recorded:
        return first.at == second.at or has_same_reset(first, second)
    return has_same_reset(first, second) or (
        first.cause is second.cause and first.resets_at is second.resets_at is None
    )


def is_same_outage(previous_stop: Stop, refusal: Stop, now: float) -> bool:
    """Return whether the limit or error behind `refusal` is the one that caused `previous_stop`."""
    if not previous_stop.kind is refusal.kind is StopKind.LIMIT:
        return previous_stop.kind is refusal.kind
    if (previous_stop.resets_at is None) != (refusal.resets_at is None):
        return False
    return refusal.resets_at is None or refusal.resets_at <= now or has_same_reset(previous_stop, refusal)


def has_same_reset(first: Stop, second: Stop) -> bool:
    """Return whether `first` and `second` have reset times within `RESET_TOLERANCE_SECONDS` of each other."""
    if first.resets_at is None or second.resets_at is None:
        return False
    return abs(first.resets_at - second.resets_at) <= RESET_TOLERANCE_SECONDS


def get_resume_message(resume: PendingResume, config: Config) -> str:
    """Return the text to send for the kind of stop in `resume`."""
    messages = {StopKind.LIMIT: config.retry_message, StopKind.ERROR: config.error_message}
    return messages.get(resume.stop.kind, INTERRUPTED_MESSAGE)
