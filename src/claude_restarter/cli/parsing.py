"""Parse free text, which may start with a dash, and times as people type them."""

import re
import sys
import time
from datetime import date, datetime, timedelta, tzinfo
from typing import Final, Literal, override

import click

from claude_restarter.claude.messages import MAX_MESSAGE_LENGTH
from claude_restarter.errors import EXIT_USAGE, RestarterError
from claude_restarter.formatting import DAY_SECONDS, UNIT_SECONDS, convert_to_utf8, format_duration
from claude_restarter.system.console import get_local_zone

type DueTime = float | Literal["reset"]  # A Unix time, or `RESET`.

RESET: Final = "reset"
MAX_DAYS_AHEAD = 30
_MAX_INPUT_BYTES = 8 * MAX_MESSAGE_LENGTH
_DURATION_PART = r"(\d{1,7}(?:\.\d+)?) ?(d|h|m|s)(?:ays?|ours?|rs?|in(?:ute)?s?|ec(?:ond)?s?)? ?"
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_TIME_OF_DAY = r"(?P<hour>\d\d?)(?:[:.](?P<minute>\d\d)(?::(?P<second>\d\d))?)? ?(?:(?P<meridiem>[ap])\.?m\.?)?"
_TIME_EXAMPLES = "try 3am, 03:30, 'tomorrow 9:00', 'mon 8am', +2h, reset or 2027-01-05T07:00"


class TextCommand(click.Command):
    """Takes an argument such as `- fix the tests` or `--force is broken` for text, and not for an option."""

    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options, operands, trailing_arguments = self.split_arguments(ctx, args)
        return super().parse_args(ctx, [*options, "--", *operands, *trailing_arguments])

    def split_arguments(self, ctx: click.Context, arguments: list[str]) -> tuple[list[str], list[str], list[str]]:
        """Return the options with their values, the operands, and all that follows `--`."""
        declared = {name: each for each in self.get_params(ctx) if isinstance(each, click.Option) for name in each.opts}
        options, operands, remaining = list[str](), list[str](), iter(arguments)
        for argument in remaining:
            if argument == "--":
                break
            is_declared = argument.partition("=")[0] in declared
            looks_like_option = argument.startswith("-") and argument != "-" and len(argument.split()) == 1
            if not (is_declared or (looks_like_option and not ctx.ignore_unknown_options)):
                operands.append(argument)
                continue
            options.append(argument)
            if _takes_next_argument(argument, declared):
                if (value := next(remaining, None)) is None and not ctx.resilient_parsing:
                    raise click.BadOptionUsage(argument, f"Option {argument!r} requires an argument.", ctx)
                options.append(value or "")
        return options, operands, list(remaining)


class ClaudeFlagsCommand(TextCommand):
    """Passes what follows `--` as `ctx.obj`, because click would mix it with the operands."""

    @override
    def split_arguments(self, ctx: click.Context, arguments: list[str]) -> tuple[list[str], list[str], list[str]]:
        options, operands, ctx.obj = super().split_arguments(ctx, arguments)
        return options, operands, []

    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            message = f"no such option {error.option_name}; Claude Code's flags go after --"
            raise click.UsageError(message, ctx) from error

    @override
    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- CLAUDE FLAGS]"]


def get_single_value(ctx: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
    """Return the one value of a `multiple` option that applies to the whole command, so that a second is not lost."""
    if len(set(values)) > 1:
        raise click.BadParameter(f"it applies to the whole command, got {len(values)} values")
    return values[0] if values else None


def read_message_argument(argument: str) -> str:
    """Return `argument` or, for `-`, the text on standard input."""
    if argument != "-":
        return argument
    data = sys.stdin.buffer.read(_MAX_INPUT_BYTES + 1) if sys.stdin else b""
    if len(data) > _MAX_INPUT_BYTES:
        message = f"the message on standard input is longer than {MAX_MESSAGE_LENGTH:,} characters"
        raise RestarterError(message, EXIT_USAGE)
    try:
        return convert_to_utf8(data).decode("utf-8-sig").replace("\r\n", "\n").strip()
    except UnicodeDecodeError as error:
        raise RestarterError(f"the message on standard input is not UTF-8 at byte {error.start}", EXIT_USAGE) from error


def parse_due_time(text: str) -> DueTime:
    """Return the value of `--at`. Raise a `ValueError` or an `OverflowError` that names the problem."""
    return RESET if text.strip().lower() == RESET else parse_future_time(text[:100], time.time(), get_local_zone())


def parse_duration(text: str) -> float | None:
    """Return the seconds in a `text` such as `1h30m`; None if it is no duration."""
    if not re.fullmatch(rf"(?:{_DURATION_PART}){{1,4}}", text := text.strip().lower()):
        return None
    return sum(float(number) * UNIT_SECONDS[unit] for number, unit in re.findall(_DURATION_PART, text))


def parse_future_time(text: str, now: float, zone: tzinfo | None) -> float:
    """Return the Unix time that `text` denotes. Raise a `ValueError` that names the problem."""
    text = " ".join(text.lower().split())
    if (match := re.fullmatch(r"(?:\+|in )(.*)", text)) and (seconds := parse_duration(match[1])) is not None:
        timestamp = now + seconds
    elif re.match(r"\d{4}-?\d\d-?\d\d[t ]\d", text):
        timestamp = convert_to_timestamp(_parse_iso_time(text), zone)
    else:
        timestamp = _parse_time_of_day(text.replace("noon", "12pm").replace("midnight", "12am"), now, zone)
    if timestamp < now:
        raise ValueError("that time has passed")
    if timestamp > now + MAX_DAYS_AHEAD * DAY_SECONDS:
        raise ValueError(f"that is more than {MAX_DAYS_AHEAD} days away")
    return timestamp


def format_future_time(timestamp: float) -> str:
    """Return `timestamp` with its date, zone and distance, so that the user can check how `--at` was parsed."""
    zone = get_local_zone()
    local_time = datetime.fromtimestamp(timestamp, zone).astimezone(zone)
    return f"{local_time:%a %d %b %H:%M %Z} (in {format_duration(timestamp - time.time())})"


def convert_to_timestamp(value: datetime, default_zone: tzinfo | None) -> float:
    """Return the Unix time of `value`, which is in `default_zone` if it is naive."""
    return (value if value.tzinfo else value.replace(tzinfo=default_zone)).timestamp()


def _takes_next_argument(argument: str, declared: dict[str, click.Option]) -> bool:
    """In a cluster such as `-ls`, only the last option can, and only if those before it are flags."""
    names = [argument] if argument.startswith("--") else [f"-{letter}" for letter in argument[1:]]
    takes_value = [name in declared and not declared[name].is_flag for name in names]
    return takes_value[-1] and not any(takes_value[:-1])


def _parse_iso_time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text.upper())
    except ValueError:
        raise ValueError(f"that is no date and time; {_TIME_EXAMPLES}") from None


def _parse_time_of_day(text: str, now: float, zone: tzinfo | None) -> float:
    """Return the next occurrence of a time with an optional day before or after it."""
    match = re.fullmatch(rf"(?:(?P<prefix>[a-z]{{3,}}),? )?(?:at )?{_TIME_OF_DAY}(?: (?P<suffix>[a-z]{{3,}}))?", text)
    if not match or not (match["minute"] or match["meridiem"]) or (match["prefix"] and match["suffix"]):
        raise ValueError(_TIME_EXAMPLES)
    hour, minute, second = (int(match[group] or 0) for group in ("hour", "minute", "second"))
    if not (minute < 60 and second < 60 and (1 <= hour <= 12 if match["meridiem"] else hour < 24)):
        raise ValueError(f"that is no time of day; {_TIME_EXAMPLES}")
    hour = hour % 12 + 12 * (match["meridiem"] == "p") if match["meridiem"] else hour
    days = _list_candidate_days(match["prefix"] or match["suffix"], datetime.fromtimestamp(now, zone).date())
    timestamps = [datetime(day.year, day.month, day.day, hour, minute, second, tzinfo=zone).timestamp() for day in days]
    return next((timestamp for timestamp in timestamps if timestamp >= now), timestamps[-1])


def _list_candidate_days(name: str | None, today: date) -> list[date]:
    """Return the dates that the day `name` can denote, nearest first."""
    week = [today + timedelta(offset) for offset in range(8)]
    relative_days = {None: week[:2], "tonight": week[:2], "today": week[:1], "tomorrow": week[1:2]}
    if days := relative_days.get(name) or [day for day in week if name and _WEEKDAYS[day.weekday()].startswith(name)]:
        return days
    raise ValueError(_TIME_EXAMPLES)


def _parse_at_option(ctx: click.Context, option: click.Parameter, values: tuple[str, ...]) -> DueTime | None:
    value = get_single_value(ctx, option, values)
    try:
        return None if value is None else parse_due_time(value)
    except (ValueError, OverflowError) as error:
        raise click.BadParameter(str(error)) from error


at_option = click.option(
    "--at", metavar="TIME", multiple=True, callback=_parse_at_option,
    help="Not before: 3am, 'tomorrow 9:00', +2h, or reset for the end of the five-hour window.",
)  # fmt: skip
check_option = click.option(
    "--if", "check", metavar="COMMAND", multiple=True, callback=get_single_value,
    help="Run this shell command when it is due, and continue only if it succeeds.",
)  # fmt: skip
