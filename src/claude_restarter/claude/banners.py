"""Parsing of a banner into a `Stop`: its cause and its reset time.

A banner is the text with which Claude Code reports a stop, on screen, in the transcript or in `-p` output.
"""

import math
import re
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta, tzinfo
from zoneinfo import ZoneInfo

from dateutil import parser, tz
from msgspec import Struct

from claude_restarter.claude import patterns
from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.claude.stops import CAUSES_BY_LABEL, MODEL_LIMITS, WINDOW_SECONDS, Stop, StopCause, StopKind
from claude_restarter.formatting import HOUR_SECONDS, UNIT_SECONDS

_MAX_BANNER_LENGTH = 500
_MAX_WAIT_SECONDS = 400 * 24 * HOUR_SECONDS

_PARSER_INFO = parser.parserinfo()
_EPOCH = re.compile(r"(?:\||resets? (?:at )?)(\d{10})(?:\d{3})?\b", re.IGNORECASE)
_AMOUNT = r"(\d{1,6}(?:\.\d+)?|an?(?= )) ?(d(?:ays?)?|h(?:(?:ou)?rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)(?![a-z])"
_DURATION = re.compile(rf":?[ -](?:(?:in|after):? )?(?:about |~)?((?:{_AMOUNT}(?:,? and |,? )?)+)", re.IGNORECASE)
_BARE_SECONDS = re.compile(r"[ -]after:? (\d{1,6})(?![\d:-]| ?\w)", re.IGNORECASE)  # As in Retry-After.
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_DATE_TIME = re.compile(
    rf"""
    :?\ (?:(?:at|on)\ )?
    (?:(?P<day>today|tomorrow|(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?\b),?\ ?)?
    (?:(?P<date>\d{{4}}-\d\d-\d\d|(?:{_MONTH}\ {_DAY}|{_DAY}\ {_MONTH})(?![\d:]|\ ?[ap]m)(?:,?\ \d{{4}})?)[,T]?\ ?)?
    (?:at\ )?
    (?P<clock>\d{{1,2}}(?::\d\d){{0,2}}\ ?[ap]\.?m\b\.?|\d{{1,2}}(?::\d\d){{1,2}}(?:\.\d+)?|noon|midnight)?
    (?:\ ?\((?P<zone>[\w/+:\ -]{{1,60}})\)|\ ?(?P<bare_zone>(?-i:(?:UTC|GMT)?[+-]\d[\d:]*|[A-Z]{{1,5}}\b)))?
    """,
    re.IGNORECASE | re.VERBOSE,
)
_UTC_OFFSET = re.compile(r"(?:UTC|GMT)?([+-])(\d{1,2}):?(\d\d)?")
_ZONE_ABBREVIATIONS = {
    "Z": "UTC",
    **dict.fromkeys(["PT", "PST", "PDT"], "America/Los_Angeles"),
    **dict.fromkeys(["ET", "EDT"], "America/New_York"),
    "CEST": "CET",
}
_REFUSAL_STATUSES = ("402", "403", "429")  # With any other status, the text must state an exhausted quota.
_HTTP_ERROR = re.compile(
    r"api error:? \(?(?:(?:request rejected \()?(?P<status>[45]\d\d)\b|server is temporarily limiting requests)"
    r"(?: \(not your usage limit\))?(?P<text>.*?)(?:this is a server side issue|$)"
)
# Words are separated by spaces here: `_normalize_text` splits snake_case, kebab-case and camelCase.
_FUNDS = r"(?:balance|funds?|credits?|wallet|deposit)"
_EMPTY_BALANCE = re.compile(
    rf"\b(?:insufficient|not enough|no|zero|negative|low|out of|requires more) (?:\w+ ){{0,2}}{_FUNDS}\b"
    rf"|\b{_FUNDS} (?:\w+ ){{0,3}}(?:insufficient|low|not enough|zero|negative|empty"
    r"|exhausted|depleted|used|r[au]n out)\b"
    r"|\bbalance(?: is|:)? \W?0(?:\.0+)?(?![.\d]*\d)|\binsufficient (?:user )?quota"
    r"|current quota, please check your plan and billing|(?:余额|积分|用户额度).{0,4}(?:不足|用完|耗尽)"
)
_PAYMENT_DUE = re.compile(
    r"\b(?:arrear\w*|overdue|past due|unpaid|payment (?:is )?(?:required|failed))\b"
    r"|\b(?:subscription|plan|package|trial) (?:has |is )?(?:expired|ended)|欠费|(?:套餐|订阅).{0,4}[到过]期"
)
_PAYMENT_REQUEST = re.compile(rf"\b(?:recharge|top up|(?:add|buy|purchase) (?:\w+ )?{_FUNDS}|payment method)\b|充值")
_RATE = re.compile(
    r"(?:\bper |/ ?|\bevery |\b(?:with)?in (?:an?|one|the last) )(?:\d+ )?(?:second|sec|minute|min)s?\b"
    r"|\b(?:[io]?tpm|rp[ms]|qp[ms]|concurren\w+|simultaneous|parallel|requests per (?:base )?model)\b"
    r"|并发|每分钟|每秒|频率|频繁"
)
_RATE_LIMIT = re.compile(r"rate limit|too many requests")
_RETRY_IN_SECONDS = re.compile(r"\b(?:in|after):? \d{1,3}(?:\.\d+)? ?(?:ms|s|secs?|seconds?)\b")
_QUOTA = re.compile(
    r"\b(?:(?<!check )quotas?|allowance|budget|free tier"
    r"|(?:usage|session|spend|spending|cost|credit|plan|key|billing) (?:\w+ )?(?:limit|cap|allocation)s?)\b"
    r"|额度|配额|限额|使用上限|用量"
)
_MONEY = re.compile(r"\b(?:budget|spend|spending|cost)\b")
_EXHAUSTION = re.compile(
    r"\b(?:exceed\w*|reached|exhausted|depleted|hit|used|consumed|spent|too many|over|out of|crossed|surpassed"
    r"|(?:no|zero|0) (?:\w+ ){0,3}(?:remaining|left)|rate limited)\b|达到|已达|用完|用尽|耗尽|超[出过限]|不足"
)
_RESET = re.compile(r"\b(?:will (?:be )?reset|resets? (?:at|in|on|after|when|tomorrow))\b|重置")
_PERIODS = [
    (StopCause.MONTHLY_LIMIT, re.compile(r"\b(?:monthly|month|billing (?:cycle|period))\b|[每本当]月|月度")),
    (StopCause.WEEKLY_LIMIT, re.compile(r"\b(?:weekly|week|(?:7|seven) ?d(?:ays?)?)\b|[每本]周|周[限额]|7 ?天")),
    (StopCause.DAILY_LIMIT, re.compile(r"\b(?:daily|day|today|[rt]pd|24 ?h(?:ours?|rs?)?)\b|[每今当][日天]|日[限额]")),
    (StopCause.FIVE_HOUR_LIMIT, re.compile(r"\b(?:5|five) ?h(?:ours?|rs?)?\b|(?<!\d)[5五] ?个?小时")),
]
_OTHER_HOURS = re.compile(
    r"(?<![\d.:])(\d{1,3}) ?(?:h(?:ours?|rs?)?\b|个?小时)|\b(?:hourly|(?:per|this) hour)\b|每小时"
)
# A period counts only in a sentence that names a metered resource.
_METERED = re.compile(rf"\b(?:limit|cap|usage|tokens|requests|credits|window)|{_QUOTA.pattern}|上限|限制|次数")
# The same words with other meanings: a retry delay, a price, a plan name, the size of one request.
_UNRELATED = re.compile(
    r"\b(?:again|retry|resets?|wait) (?:(?:in|after|for) )?(?:about )?(?:\d+ ?(?:d|h|days?|hours?|hrs?)\b,? ?)+"
    r"|[$€£¥] ?[\d.]+ ?(?:/|per |a )month|\b(?:monthly|weekly|daily|\d+ days?) (?=plan|subscription|trial)"
    r"|\b(?:token|thinking|retry|context(?: window)?) budget|\bbudget tokens|\bcontext (?:window )?limit"
)


def classify_banner(text: str) -> StopCause | None:
    """Return the cause of the stop that `text` reports, or None if it is not a banner."""
    banner = _normalize_banner(text)
    if (wrapped := patterns.WRAPPED_BANNER.match(banner)) and (nested_cause := classify_banner(wrapped[1])):
        return nested_cause
    cause = next((cause for cause, pattern in patterns.BANNER_CAUSES if pattern.match(banner)), None)
    if cause and (provider_cause := classify_provider_error(banner)):
        return provider_cause
    return classify_limit(banner) if cause is StopCause.USAGE_LIMIT else cause


def classify_limit(banner: str) -> StopCause:
    """Return the limit that `banner` names, or `USAGE_LIMIT` if it names none."""
    if name := patterns.LIMIT_NAME.search(banner):
        return CAUSES_BY_LABEL[f"{name[0].lower()} limit"]
    return StopCause.MODEL_LIMIT if patterns.OTHER_MODEL_LIMIT.search(banner) else StopCause.USAGE_LIMIT


def parse_banner(
    text: str,
    timestamp: float,
    zone: tzinfo | None,
    *,
    cause: StopCause | None = None,
    resets_at: object = None,
    is_recorded: bool = False,
    is_reset_past: bool = False,
) -> Stop | None:
    """Return the stop for the banner `text`, which appeared at `timestamp`, or None if it is not a banner.

    `cause` and `resets_at` are Claude Code's structured fields, which override `text`. `is_reset_past` means that the
    time in `text` has passed. `zone` is the default time zone, or None for the system's.
    """
    banner = _normalize_banner(text)
    cause = cause or classify_banner(banner)
    if cause is None:
        return None
    reset, is_limit = None, cause.kind is StopKind.LIMIT
    if is_limit and isinstance(resets_at, int | float) and abs(resets_at - int(timestamp)) < _MAX_WAIT_SECONDS:
        reset = float(resets_at)
    elif is_limit:
        lookback_seconds = 24 * HOUR_SECONDS if is_reset_past else _get_lookback_seconds(cause, banner)
        reset = _find_reset_time(banner, timestamp, zone, lookback_seconds)
        # A provider may give the time in its server's time zone without naming that zone.
        reset = reset and min(reset, timestamp + find_window_seconds(banner))
    elif cause.kind is StopKind.ERROR and (retry_hint := patterns.RETRY_TIME.search(banner)):
        reset = _find_reset_time(banner[retry_hint.start() :], timestamp, zone)
    return Stop(cause, timestamp, reset, is_recorded, banner)


def build_custom_limit(text: str, timestamp: float, zone: tzinfo | None) -> Stop:
    """Return the stop for a `customPatterns` match. `text` can be part of an answer, so the stop omits it."""
    return Stop(StopCause.CUSTOM_LIMIT, timestamp, _find_reset_time(text, timestamp, zone), banner="(a custom pattern)")


def parse_notice(text: str) -> AutoContinueState | None:
    """Return the auto-continue state that the notice `text` reports, or None."""
    return next((state for state, pattern in patterns.AUTO_CONTINUE_NOTICES if pattern.match(text)), None)


def extract_agent_banner(text: str) -> str | None:
    """Return the limit banner in `text`, the failure report of an agent or a teammate, or None."""
    report = patterns.AGENT_BANNER.match(_normalize_banner(text))
    cause = classify_banner(report[1]) if report else None
    return report[1] if report and cause and cause.kind is StopKind.LIMIT else None


def _get_lookback_seconds(cause: StopCause, banner: str) -> float:
    """Return how far in the past a time of day in `banner` can be before it refers to the next day."""
    if patterns.SESSION_LIMIT.search(banner):
        return 6 * HOUR_SECONDS  # Its reset is never more than five hours ahead.
    is_long_window = cause in (StopCause.WEEKLY_LIMIT, StopCause.MONTHLY_SPEND_LIMIT, *MODEL_LIMITS)
    return HOUR_SECONDS / 3 if is_long_window else HOUR_SECONDS


def _normalize_banner(text: str) -> str:
    return " ".join(text[: 4 * _MAX_BANNER_LENGTH].split())[:_MAX_BANNER_LENGTH]


def _find_reset_time(text: str, now: float, zone: tzinfo | None, lookback_seconds: float = 3600) -> float | None:
    """Return the first reset time in `text` as Unix time, or None if it is missing or implausibly far from `now`."""
    phrases = [text[prefix.end() :] for prefix in patterns.RESET_PREFIX.finditer(text)]
    phrases += [f" {text[prefix.end() :]}" for prefix in patterns.RESET_TIMESTAMP.finditer(text)]
    resets = (_parse_time_phrase(phrase, now, zone, lookback_seconds) for phrase in phrases)
    epoch = _EPOCH.search(text)
    reset = float(epoch[1]) if epoch else next((reset for reset in resets if reset is not None), None)
    return reset if reset is not None and abs(reset - now) < _MAX_WAIT_SECONDS else None


def _parse_time_phrase(phrase: str, now: float, default_zone: tzinfo | None, lookback_seconds: float) -> float | None:
    if duration := _DURATION.match(phrase):
        parts = re.findall(_AMOUNT, duration[1].lower())
        return now + sum((1 if count[0] == "a" else float(count)) * UNIT_SECONDS[unit[0]] for count, unit in parts)
    if seconds := _BARE_SECONDS.match(phrase):
        return now + int(seconds[1])
    return _parse_date_time(phrase, now, default_zone, lookback_seconds)


def _parse_date_time(phrase: str, now: float, default_zone: tzinfo | None, lookback_seconds: float) -> float | None:
    match = _DATE_TIME.match(phrase)
    if not match or not (match["clock"] or match["date"] or match["day"]):
        return None
    zone = _parse_zone(match["zone"] or match["bare_zone"]) or default_zone
    today = datetime.fromtimestamp(now, zone).date()
    try:
        time_of_day = _parse_time_of_day(match["clock"])
        dates = _list_candidate_dates(match["date"], match["day"], today)
        timestamps = [_to_timestamp(day, time_of_day, zone) for day in dates]
    except ValueError, OverflowError:
        return None
    if match["date"] or len(timestamps) == 1:
        return min(timestamps, key=lambda timestamp: abs(timestamp - now), default=None)
    return min((timestamp for timestamp in timestamps if timestamp > now - lookback_seconds), default=None)


def _parse_time_of_day(text: str | None) -> time:
    text = (text or "").lower().replace("noon", "12pm").replace("midnight", "")
    return parser.parse(text, default=datetime(2000, 1, 1)).time() if text else time()


def _list_candidate_dates(date_text: str | None, day_name: str | None, today: date) -> list[date]:
    """Return the dates near `today` that `date_text` or `day_name` can refer to."""
    if date_text:
        day = parser.parse(date_text, default=datetime(4, 1, 1)).date()  # A leap year that no banner names.
        if day.year != 4:
            return [day]
        month_starts = (date(today.year + offset, day.month, 1) for offset in (-1, 0, 1))
        return [start + timedelta(day.day - 1) for start in month_starts]
    nearby_dates = [today + timedelta(offset) for offset in range(-1, 9)]
    if not day_name:
        return nearby_dates
    if day_name.lower() in ("today", "tomorrow"):
        return [today + timedelta(day_name.lower() == "tomorrow")]
    return [day for day in nearby_dates if day.weekday() == _PARSER_INFO.weekday(day_name[:3])]


def _to_timestamp(day: date, time_of_day: time, zone: tzinfo | None) -> float:
    """Return Unix time. An ambiguous time at a DST change resolves to the later one, as an early retry would fail."""
    return max(datetime.combine(day, time_of_day, zone).replace(fold=fold).timestamp() for fold in (0, 1))


def _parse_zone(name: str | None) -> tzinfo | None:
    name = (name or "").replace(" ", "")  # A narrow pane can wrap a long name at any character.
    if (offset := _UTC_OFFSET.fullmatch(name)) and int(offset[2]) < 15:
        seconds = int(offset[2]) * 3600 + int(offset[3] or 0) * 60
        return tz.tzoffset(None, seconds if offset[1] == "+" else -seconds)
    try:
        return ZoneInfo(_ZONE_ABBREVIATIONS.get(name, name))
    except KeyError, ValueError, OSError:
        return None


class _Period(Struct, frozen=True):
    index: int  # An index into the error text.
    cause: StopCause
    seconds: float


def classify_provider_error(banner: str) -> StopCause | None:
    """Return the cause that the provider's text in `banner` states, or None if it states none."""
    error = _HTTP_ERROR.search(_normalize_text(banner))
    if error is None:
        return None
    text, status = error["text"], error["status"] or "429"
    period = min(_find_periods(text), key=lambda period: period.index, default=None)
    is_exhausted = bool(_EXHAUSTION.search(text))
    is_quota_exhausted = is_exhausted and bool(_QUOTA.search(text))
    rate = _RATE.search(text)

    if _PAYMENT_DUE.search(text):
        return StopCause.NO_CREDIT
    if period and not (rate and rate.start() < period.index):
        is_stated = is_exhausted or _QUOTA.search(text) or _EMPTY_BALANCE.search(text)
        if is_quota_exhausted or (is_stated and status in _REFUSAL_STATUSES):
            return period.cause
    if rate or _RETRY_IN_SECONDS.search(text):
        return StopCause.THROTTLED if is_exhausted and status in _REFUSAL_STATUSES else None
    # A balance that has a reset time is a quota.
    has_reset = bool(_RESET.search(text)) and (status == "429" or is_exhausted) and status in _REFUSAL_STATUSES
    if _EMPTY_BALANCE.search(text) and not has_reset:
        return StopCause.NO_CREDIT
    if is_quota_exhausted or has_reset:
        return StopCause.SPEND_LIMIT if _MONEY.search(text) else StopCause.USAGE_LIMIT
    return StopCause.NO_CREDIT if _PAYMENT_REQUEST.search(text) and not _RATE_LIMIT.search(text) else None


def find_window_seconds(banner: str) -> float:
    """Return the length of the shortest quota window that a provider's error in `banner` names, or infinity."""
    error = _HTTP_ERROR.search(_normalize_text(banner))
    return min((period.seconds for period in _find_periods(error["text"] if error else "")), default=math.inf)


def _find_periods(text: str) -> Iterator[_Period]:
    for sentence in re.finditer(r"(?:[^.!;。]|\.(?=\S))+", text):
        if not _METERED.search(sentence[0]):
            continue
        named_periods = [(match, cause) for cause, pattern in _PERIODS if (match := pattern.search(sentence[0]))]
        yield from (
            _Period(sentence.start() + match.start(), cause, WINDOW_SECONDS[cause]) for match, cause in named_periods
        )
        if not named_periods and (hours := _OTHER_HOURS.search(sentence[0])):
            yield _Period(sentence.start() + hours.start(), StopCause.USAGE_LIMIT, max(1, int(hours[1] or 1)) * 3600)


def _normalize_text(banner: str) -> str:
    text = re.sub(r"[_-]|(?<=[a-z])(?=[A-Z])", " ", re.sub(r"https?://\S+", "", banner)).lower()
    return _UNRELATED.sub("", text)
