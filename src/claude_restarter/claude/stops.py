"""Stops and their causes. To add a cause, add a `StopCause` member and a pattern in `patterns.py`."""

from enum import StrEnum
from typing import Annotated, Self

from msgspec import Meta, Struct

from claude_restarter.formatting import DAY_SECONDS, HOUR_SECONDS, remove_whitespace

type Timestamp = Annotated[float, Meta(ge=0, lt=1e11)]  # Unix time, in seconds.


class StopKind(StrEnum):
    """A class of stops with one remedy: waiting for the reset, a retry, user action, or resuming immediately."""

    LIMIT = "limit"
    ERROR = "error"
    NEEDS_USER = "needs-user"
    INTERRUPTED = "interrupted"


class StopCause(StrEnum):
    """The cause of a stop. Only `label` is shown and only the value is stored: error text can contain an API key."""

    USAGE_LIMIT = "usage_limit", StopKind.LIMIT, "usage limit"
    FIVE_HOUR_LIMIT = "five_hour_limit", StopKind.LIMIT, "5-hour limit"
    SESSION_LIMIT = "session_limit", StopKind.LIMIT, "session limit"
    DAILY_LIMIT = "daily_limit", StopKind.LIMIT, "daily limit"
    WEEKLY_LIMIT = "weekly_limit", StopKind.LIMIT, "weekly limit"
    MONTHLY_LIMIT = "monthly_limit", StopKind.LIMIT, "monthly limit"
    OPUS_LIMIT = "opus_limit", StopKind.LIMIT, "opus limit"
    SONNET_LIMIT = "sonnet_limit", StopKind.LIMIT, "sonnet limit"
    HAIKU_LIMIT = "haiku_limit", StopKind.LIMIT, "haiku limit"
    FABLE_LIMIT = "fable_limit", StopKind.LIMIT, "fable limit"
    MODEL_LIMIT = "model_limit", StopKind.LIMIT, "model limit"
    MONTHLY_SPEND_LIMIT = "monthly_spend_limit", StopKind.LIMIT, "monthly spend limit"
    SPEND_LIMIT = "spend_limit", StopKind.LIMIT, "spend limit"
    CUSTOM_LIMIT = "custom_limit", StopKind.LIMIT, "custom limit"
    PERSISTENT_THROTTLING = "persistent_throttling", StopKind.LIMIT, "persistent rate limit"

    THROTTLED = "throttled", StopKind.ERROR, "throttled"
    OVERLOADED = "overloaded", StopKind.ERROR, "overloaded"
    SERVER_ERROR = "server_error", StopKind.ERROR, "server error"
    BROKEN_STREAM = "broken_stream", StopKind.ERROR, "broken response"
    LOGIN_BUSY = "login_busy", StopKind.ERROR, "login being refreshed"
    CONNECTION_LOST = "connection_lost", StopKind.ERROR, "connection lost"
    NO_CONNECTION = "no_connection", StopKind.ERROR, "no connection"

    LOGGED_OUT = "logged_out", StopKind.NEEDS_USER, "logged out"
    NO_CREDIT = "no_credit", StopKind.NEEDS_USER, "no credit"
    CONTEXT_FULL = "context_full", StopKind.NEEDS_USER, "context full"
    REQUEST_REFUSED = "request_refused", StopKind.NEEDS_USER, "request refused"
    BLOCKED = "blocked", StopKind.NEEDS_USER, "blocked for your account"
    VERIFICATION_REQUIRED = "verification_required", StopKind.NEEDS_USER, "account verification required"
    OUTPUT_TOO_LONG = "output_too_long", StopKind.NEEDS_USER, "response too long"
    UNKNOWN_ERROR = "unknown_error", StopKind.NEEDS_USER, "an API error that is not recognised"

    INTERRUPTED = "interrupted", StopKind.INTERRUPTED, "interrupted"
    PAUSED = "paused", StopKind.INTERRUPTED, "paused"  # By the mod, for the reserve.

    kind: StopKind
    label: str

    def __new__(cls, value: str, kind: StopKind, label: str) -> Self:
        """Create a member that is serialized as `value`."""
        member = str.__new__(cls, value)
        member._value_, member.kind, member.label = value, kind, label
        return member


CAUSES_BY_LABEL = {cause.label: cause for cause in StopCause}
# A limit on one model is weekly, unless its banner names another period.
MODEL_LIMITS = (
    StopCause.OPUS_LIMIT,
    StopCause.SONNET_LIMIT,
    StopCause.HAIKU_LIMIT,
    StopCause.FABLE_LIMIT,
    StopCause.MODEL_LIMIT,
)
# The maximum duration of each limit.
WINDOW_SECONDS = {
    StopCause.FIVE_HOUR_LIMIT: 5 * HOUR_SECONDS,
    StopCause.DAILY_LIMIT: DAY_SECONDS,
    StopCause.WEEKLY_LIMIT: 7 * DAY_SECONDS,
    StopCause.MONTHLY_LIMIT: 31 * DAY_SECONDS,
}


class Stop(Struct, frozen=True):
    """An end of work that the user did not request. `at` and `resets_at` are Unix times."""

    cause: StopCause
    at: Timestamp
    resets_at: Timestamp | None = None
    is_recorded: bool = False  # `at` is the time of the stop itself, not the time when it was first observed.
    banner: str = ""  # Used only to recognize the same stop again. Never shown or stored.

    def __repr__(self) -> str:
        return f"Stop{(self.cause, self.at, self.resets_at, self.is_recorded)}"

    @property
    def kind(self) -> StopKind:
        """The kind of `cause`."""
        return self.cause.kind

    def is_repeat_of(self, earlier: Stop) -> bool:
        """Return whether this is another observation of `earlier` that adds no information."""
        if self.is_recorded:
            return earlier.is_recorded and self.at == earlier.at
        if self.kind is not earlier.kind or (self.resets_at is not None and earlier.resets_at is None):
            return False
        banner, earlier_banner = remove_whitespace(self.banner), remove_whitespace(earlier.banner)
        return banner.startswith(earlier_banner) or earlier_banner.startswith(banner)
