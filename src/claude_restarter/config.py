"""The settings, with their defaults and valid ranges."""

from typing import Annotated

from msgspec import Meta, Struct

MAX_NUMBER = 10**7
MAX_PATTERN_COUNT = 50
MAX_RESERVE_PERCENT = 99
RESERVE_KEYS = {"five_hour": "reserveFiveHourPercent", "seven_day": "reserveWeeklyPercent"}  # By `WindowKind`.


def _build_range(minimum: float, maximum: int = MAX_NUMBER) -> Meta:
    return Meta(ge=minimum, le=maximum, description=f"a number from {minimum:g} to {maximum}")


Boolean = Annotated[bool, Meta(description="true or false")]
Message = Annotated[str, Meta(description="a string")]


class Config(Struct, frozen=True, rename="camel"):
    """The keys of the config file. Each description completes the error message "KEY must be …"."""

    margin_seconds: Annotated[float, _build_range(0)] = 120
    poll_interval_seconds: Annotated[float, _build_range(1)] = 5
    max_retries: Annotated[float, _build_range(1)] = 100
    fallback_wait_hours: Annotated[float, _build_range(0.001)] = 5
    retry_message: Message = "Continue where you left off. The previous turn hit the usage limit."
    error_message: Message = "Continue where you left off. The previous turn was cut short by a temporary API error."
    custom_patterns: Annotated[
        tuple[str, ...], Meta(max_length=MAX_PATTERN_COUNT, description=f"a list of at most {MAX_PATTERN_COUNT}")
    ] = ()
    foreground_commands: Annotated[
        tuple[str, ...], Meta(min_length=1, description="a list of strings that is not empty")
    ] = ("node", "claude", "npx", "tsx", "bun", "deno")
    detached_idle_hours: Annotated[float, _build_range(0)] = 24
    notifications: Boolean = True
    notify_command: Annotated[tuple[str, ...], Meta(description="a list of strings")] = ()
    keep_awake: Boolean = True
    usage_warning_percent: Annotated[float, _build_range(0, 100)] = 90
    reserve_five_hour_percent: Annotated[float, _build_range(0, MAX_RESERVE_PERCENT)] = 0
    reserve_weekly_percent: Annotated[float, _build_range(0, MAX_RESERVE_PERCENT)] = 0

    @property
    def reserves(self) -> dict[str, float]:
        """The reserved percentage of each `WindowKind` that has one."""
        percents = {"five_hour": self.reserve_five_hour_percent, "seven_day": self.reserve_weekly_percent}
        return {kind: percent for kind, percent in percents.items() if percent}
