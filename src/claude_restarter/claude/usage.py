"""Claude Code's usage figures as the mod reports them, and the account to which they belong."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from claude_restarter.claude.arguments import is_enabled_value
from claude_restarter.formatting import DAY_SECONDS, HOUR_SECONDS

DEFAULT_PROVIDER = "anthropic"
_CLOUD_VARIABLES = {
    "CLAUDE_CODE_USE_BEDROCK": "bedrock",
    "CLAUDE_CODE_USE_VERTEX": "vertex",
    "CLAUDE_CODE_USE_FOUNDRY": "foundry",
}
_URL_HOST = re.compile(r"\w+://(?:[^/]*@)?([^/?#]+)")
_METADATA_RECORD = re.compile(rb'^\{"type":"(?:session-owner|api-request-route|custom-title)".*$', re.MULTILINE)

type Percent = Annotated[float, Meta(ge=0, le=1000)]


class WindowKind(StrEnum):
    """A rate-limit window of a subscription."""

    FIVE_HOUR = "five_hour"
    SEVEN_DAY = "seven_day"

    @property
    def label(self) -> str:
        """The name that users see."""
        return "5-hour" if self is WindowKind.FIVE_HOUR else "weekly"

    @property
    def duration_seconds(self) -> int:
        """The length of the window."""
        return 5 * HOUR_SECONDS if self is WindowKind.FIVE_HOUR else 7 * DAY_SECONDS


class Window(Struct, frozen=True, array_like=True):
    """How much of a window is used, and the Unix time at which it resets."""

    kind: WindowKind
    used_percent: Percent
    resets_at: float


class Account(Struct, frozen=True, array_like=True):
    """Readings are combined only if all of these are equal."""

    config_directory: str
    provider: str
    id: str | None = None


class Reading(Struct, frozen=True, array_like=True):
    """What one conversation knew after a response or a turn. `windows` is empty if the API reported none."""

    at: float
    conversation_id: str
    cwd: str
    name: str | None
    cost_usd: float  # Since the previous reading of the same process.
    windows: tuple[Window, ...]
    uses_api_key: bool = False
    observed_at: float | None = None  # When the response came that reported `windows`, if that was before `at`.


class ReportedWindow(Struct, frozen=True, rename="camel"):
    """An entry of Claude Code's `rateLimits`."""

    kind: str
    percent_used: Percent
    resets_at: datetime | None = None


class ReportedReading(Struct, frozen=True, rename="camel"):
    """A reading as the mod writes it."""

    at: float
    cost_usd: Annotated[float, Meta(ge=0)]
    rate_limits: list[ReportedWindow]
    observed_at: float | None = None


class ReadingBatch(Struct, frozen=True, rename="camel"):
    """A file of the mod: the readings of one process and conversation that may not have been imported yet."""

    conversation_id: Annotated[str, Meta(pattern=r"\A[\w-]{1,100}\Z")]
    cwd: str
    environment: dict[str, str]  # The variables that select the config directory and the provider.
    readings: list[ReportedReading]


class TranscriptMetadata(Struct, frozen=True):
    """What a transcript says of its conversation's account and name."""

    account_ids: tuple[str, ...] = ()  # In order. There are several after /login to another account.
    name: str | None = None
    uses_api_key: bool = False


def get_provider(environment: Mapping[str, str]) -> str:
    """Return the name of the cloud provider, or the host of the gateway, that `environment` selects."""
    for name, provider in _CLOUD_VARIABLES.items():
        if is_enabled_value(environment.get(name)):
            return provider
    host = _URL_HOST.match(environment.get("ANTHROPIC_BASE_URL", ""))
    return host[1].lower() if host and host[1].lower() != "api.anthropic.com" else DEFAULT_PROVIDER


def parse_metadata(data: bytes) -> TranscriptMetadata:
    """Return the metadata in `data`, which consists of parts of a transcript, in order."""
    fields, account_ids = dict[str, str](), list[str]()
    for line in _METADATA_RECORD.findall(data):
        with suppress(ValueError):
            texts = {key: value for key, value in json.loads(line).items() if isinstance(value, str)}
            fields |= texts
            if "accountUuid" in texts and account_ids[-1:] != [texts["accountUuid"]]:
                account_ids.append(texts["accountUuid"])
    is_api_key = "key" in fields.get("credential", "").lower()
    return TranscriptMetadata(tuple(account_ids), fields.get("customTitle"), is_api_key)


def convert_batch(
    batch: ReadingBatch, config_directory: str, metadata: TranscriptMetadata
) -> tuple[Account, list[Reading]]:
    """Return the account of `batch` and its readings. After a change of account, only the last is certain to be its."""
    account_id = metadata.account_ids[-1] if metadata.account_ids else None
    readings = [
        Reading(
            each.at,
            batch.conversation_id,
            batch.cwd,
            metadata.name,
            each.cost_usd,
            _convert_windows(each.rate_limits),
            metadata.uses_api_key,
            each.observed_at,
        )
        for each in (batch.readings[-1:] if len(metadata.account_ids) > 1 else batch.readings)
    ]
    return Account(config_directory, get_provider(batch.environment), account_id), readings


def _convert_windows(reported: list[ReportedWindow]) -> tuple[Window, ...]:
    """Drop a window with no reset time, because nothing would say when its percentage has become outdated."""
    return tuple(
        Window(WindowKind(each.kind), each.percent_used, each.resets_at.timestamp())
        for each in reported
        if each.kind in WindowKind and each.resets_at
    )
