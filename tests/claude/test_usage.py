"""The provider, a transcript's metadata, and the conversion of the mod's readings."""

import json
from datetime import UTC, datetime

import pytest

from claude_restarter.claude.usage import (
    Account,
    Reading,
    ReadingBatch,
    ReportedReading,
    ReportedWindow,
    TranscriptMetadata,
    Window,
    WindowKind,
    convert_batch,
    get_provider,
    parse_metadata,
)
from support.records import build_metadata_record, build_prompt

RESET_TIME = datetime.fromtimestamp(18_000, UTC)


def build_batch(*readings):
    return ReadingBatch("abc", "/work", {}, list(readings))


@pytest.mark.parametrize(
    ("environment", "expected_provider"),
    [
        ({}, "anthropic"),
        ({"ANTHROPIC_BASE_URL": "https://API.anthropic.com/v1"}, "anthropic"),
        ({"ANTHROPIC_BASE_URL": "not a URL"}, "anthropic"),
        ({"ANTHROPIC_BASE_URL": "https://user:secret@Gateway.example:8443/a?key=secret"}, "gateway.example:8443"),
        ({"CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_BASE_URL": "https://gateway.example"}, "bedrock"),
        ({"CLAUDE_CODE_USE_BEDROCK": "0", "CLAUDE_CODE_USE_VERTEX": "TRUE"}, "vertex"),
        ({"CLAUDE_CODE_USE_FOUNDRY": "yes"}, "foundry"),
    ],
)
def test_provider(environment, expected_provider):
    assert get_provider(environment) == expected_provider


def test_metadata_has_last_name_and_each_change_of_account():
    records = [build_metadata_record("session-owner", accountUuid=each) for each in "aaba"]
    records += [build_metadata_record("custom-title", customTitle=each) for each in ("old", "billing")]
    assert parse_metadata(b"".join(records)) == TranscriptMetadata(("a", "b", "a"), "billing")


@pytest.mark.parametrize(
    ("credentials", "uses_api_key"), [(["apiKey"], True), (["oauth"], False), (["apiKey", "oauth"], False)]
)
def test_last_credential_tells_api_key(credentials, uses_api_key):
    data = b"".join(build_metadata_record("api-request-route", credential=each) for each in credentials)
    assert parse_metadata(data).uses_api_key is uses_api_key


@pytest.mark.parametrize(
    "data",
    [
        b"",
        build_metadata_record("session-owner", accountUuid="a")[:-5],
        build_metadata_record("session-owner", accountUuid=["a"], credential=1),
        b'{"type":"custom-title","customTitle":"\xff"}',
        build_prompt(1, json.dumps({"type": "custom-title", "customTitle": "quoted"}, separators=(",", ":"))),
    ],
    ids=["empty", "truncated", "wrong types", "invalid UTF-8", "quoted in a prompt"],
)
def test_invalid_metadata_is_ignored(data):
    assert parse_metadata(data) == TranscriptMetadata()


def test_conversion_drops_unknown_window_and_window_without_reset():
    windows = [ReportedWindow(kind, 42, RESET_TIME) for kind in ("five_hour", "overage")]
    batch = build_batch(ReportedReading(1, 0.5, [*windows, ReportedWindow("seven_day", 17)]))
    assert convert_batch(batch, "/config", TranscriptMetadata(("a",), "billing")) == (
        Account("/config", "anthropic", "a"),
        [Reading(1, "abc", "/work", "billing", 0.5, (Window(WindowKind.FIVE_HOUR, 42, 18_000),))],
    )


@pytest.mark.parametrize(
    ("account_ids", "expected"), [((), (None, [1, 2])), (("a",), ("a", [1, 2])), (("a", "b"), ("b", [2]))]
)
def test_only_last_reading_is_kept_after_change_of_account(account_ids, expected):
    batch = build_batch(ReportedReading(1, 0, []), ReportedReading(2, 0, []))
    account, readings = convert_batch(batch, "/config", TranscriptMetadata(account_ids))
    assert (account.id, [reading.at for reading in readings]) == expected
