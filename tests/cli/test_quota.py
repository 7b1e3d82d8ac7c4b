"""`usage`, `reserve` and `order`, and the usage warning, with reading files as the mod writes them."""

import json
import os
import sys
import time
from datetime import datetime

import pytest
from store.fixtures import build_record, state_directory

from claude_restarter.store import sessions
from support.readings import READINGS_PATH, build_reading, write_readings
from support.records import build_metadata_record

__all__ = ["state_directory"]

HOUR = 3600
UNENFORCED = "The reserve can't be enforced"


@pytest.fixture
def now():
    return int(time.time())


def write_usage(sandbox, now, percent=42, **options):
    reading = build_reading(now - 130, five_hour=(percent, now + 2 * HOUR), seven_day=(17.9, now + 80 * HOUR))
    return write_readings(sandbox, reading, **options)


def write_metadata(sandbox, conversation_id, kind, **fields):
    sandbox.write_file(f".claude/projects/-work/{conversation_id}.jsonl", build_metadata_record(kind, **fields))


def load_usage(sandbox):
    return json.loads(sandbox.run_cli("usage", "--json").stdout)


def parse_timestamp(text):
    return datetime.fromisoformat(text).timestamp()


def test_usage_shows_windows_forecast_reserve_and_shares(sandbox, now):
    sandbox.write_config(reserveWeeklyPercent=20)
    write_metadata(sandbox, "site", "custom-title", customTitle="New\x1b[2J site")
    for index, (name, cost_usd) in enumerate([("docs", 0.4), ("api", 0.8), ("site", 2.7), ("billing", 6.1)]):
        windows = {"five_hour": (12 + 10 * index, now + 2 * HOUR), "seven_day": (17.9, now + 80 * HOUR)}
        write_readings(sandbox, build_reading(now - 1930 + 600 * index, cost_usd, **windows), name=name)
    five_hour, weekly, footer = sandbox.run_cli("usage").stdout.splitlines()
    assert five_hour.startswith("5-hour  ████████░░░░░░░░░░░░  42%  resets ") and five_hour.endswith(" at this rate")
    assert weekly.startswith("weekly  ████░░░░░░░░░░░░░░░░  17%  resets ") and weekly.endswith("  20% reserved")
    assert footer == "as of 2 minutes ago · this window: billing 61%, New\\x1b[2J site 27%, 2 others 12%"
    assert sandbox.run_cli("usage", "--short").stdout == "5-hour 42% · weekly 17%\n"
    assert "Usage: 5-hour 42% · weekly 17% · reserved: 20% of the weekly" in sandbox.run_cli("status").stdout
    (account,) = load_usage(sandbox)["accounts"]
    assert [each["share_percent"] for each in account["sessions"]] == [61, 27, 8, 4]
    assert now + HOUR < parse_timestamp(account["windows"][0]["exhausted_at"]) < now + 2 * HOUR


def test_usage_json_has_iso_times_and_no_forecast_from_one_reading(sandbox, now):
    write_usage(sandbox, now)
    (account,) = load_usage(sandbox)["accounts"]
    assert account["config_directory"] == str(sandbox.home / ".claude")
    assert [
        (each["kind"], each["used_percent"], parse_timestamp(each["resets_at"]), each["exhausted_at"])
        for each in account["windows"]
    ] == [("five_hour", 42, now + 2 * HOUR, None), ("seven_day", 17.9, now + 80 * HOUR, None)]
    assert {parse_timestamp(each["observed_at"]) for each in account["windows"]} == {now - 130}
    assert "do not go together" in sandbox.run_cli("usage", "--json", "--short", expected_exit_code=2).stderr


def test_window_that_has_reset_shows_no_percentage(sandbox, now):
    write_readings(sandbox, build_reading(now - HOUR, five_hour=(93, now - 60), seven_day=(17, now + 80 * HOUR)))
    output = sandbox.run_cli("usage").stdout
    assert "no reading since" in output and "93%" not in output and "this window" not in output
    assert sandbox.run_cli("usage", "--short").stdout == "weekly 17%\n"
    (account,) = load_usage(sandbox)["accounts"]
    assert ([each["kind"] for each in account["windows"]], account["sessions"]) == (["seven_day"], [])


def test_no_reading_is_explained_before_and_after_install(sandbox):
    assert sandbox.run_cli("usage", "--short").stdout == "no usage figures\n"
    sandbox.write_config(reserveWeeklyPercent=20)
    for reason in ("there is no plugin", "no turn has run yet"):
        assert reason in sandbox.run_cli("usage").stdout
        result = load_usage(sandbox)
        assert result["accounts"] == [] and reason in result["reason"]
        for command in ("reserve", "status"):
            assert reason in sandbox.run_cli(command).stdout.partition(UNENFORCED)[2]
        sandbox.run_cli("install")


@pytest.mark.parametrize(
    ("credential", "cost_usd", "environment", "reason"),
    [
        ("apiKey", 1, {}, "uses an API key"),
        ("oauth", 0, {}, "no turn has had a response yet"),
        ("oauth", 1, {"ANTHROPIC_BASE_URL": "https://gateway.example"}, "gateway.example reports none"),
        ("oauth", 1, {}, "the responses have none"),
    ],
)
def test_reading_without_windows_is_explained(installed_sandbox, now, credential, cost_usd, environment, reason):
    write_metadata(installed_sandbox, "billing", "api-request-route", credential=credential)
    write_readings(installed_sandbox, build_reading(now, cost_usd), **environment)
    assert reason in installed_sandbox.run_cli("usage").stdout
    (account,) = load_usage(installed_sandbox)["accounts"]
    assert account["windows"] == [] and reason in account["reason"]
    assert reason in installed_sandbox.run_cli("reserve", "--weekly", "20").stdout.partition(UNENFORCED)[2]


@pytest.mark.parametrize(
    ("difference", "expected_labels"),
    [
        ("directory", ["~/other", "~/.claude"]),
        ("provider", ["~/.claude, gateway.example", "~/.claude, anthropic"]),
        ("account ID", ["~/.claude, account bbbbbbbb", "~/.claude, account aaaaaaaa"]),
    ],
)
def test_two_accounts_are_not_mixed(sandbox, now, difference, expected_labels):
    environments = {
        "directory": {"CLAUDE_CONFIG_DIR": str(sandbox.home / "other")},
        "provider": {"ANTHROPIC_BASE_URL": "https://gateway.example"},
    }
    if difference == "account ID":
        write_metadata(sandbox, "billing", "session-owner", accountUuid="a" * 32)
        write_metadata(sandbox, "site", "session-owner", accountUuid="b" * 32)
    write_usage(sandbox, now - 10, 42)
    write_usage(sandbox, now, 7, name="site", **environments.get(difference, {}))
    assert [
        (account["windows"][0]["used_percent"], [each["conversation_id"] for each in account["sessions"]])
        for account in load_usage(sandbox)["accounts"]
    ] == [(7, ["site"]), (42, ["billing"])]
    assert [block.splitlines()[0] for block in sandbox.run_cli("usage").stdout.split("\n\n")] == expected_labels
    assert sandbox.run_cli("usage", "--short").stdout == (
        f"{expected_labels[0]}: 5-hour 7% · weekly 17% | {expected_labels[1]}: 5-hour 42% · weekly 17%\n"
    )


def test_malformed_files_are_ignored_and_deleted_once_old(sandbox, now):
    valid_text = write_usage(sandbox, now).read_text()
    contents = [valid_text[:-9], "", "[]", b"\xff", valid_text.replace('"percentUsed": 42', '"percentUsed": -1')]
    contents += [valid_text.replace('"billing"', '"../*"'), valid_text.replace("0.25", "NaN")]
    for index, content in enumerate(contents):
        sandbox.write_file(f"{READINGS_PATH}/{index}.json", content)
    assert sandbox.run_cli("usage", "--short").stdout == "5-hour 42% · weekly 17%\n"
    remaining_paths = list((sandbox.home / READINGS_PATH).iterdir())
    assert len(remaining_paths) == len(contents)  # The mod may still be writing them.
    for path in remaining_paths:
        os.utime(path, (now - 120, now - 120))
    assert sandbox.run_cli("usage", "--short").stdout == "5-hour 42% · weekly 17%\n"
    assert list((sandbox.home / READINGS_PATH).iterdir()) == []


def test_reserve_sets_shows_and_clears_and_keeps_other_keys(installed_sandbox, now):
    config_path = installed_sandbox.write_file(".claude-restarter.json", '{"marginSeconds": 3, "mine": [1]}')
    other_keys = json.loads(config_path.read_text())
    write_usage(installed_sandbox, now)
    assert installed_sandbox.run_cli("reserve").stdout == "No reserve is set.\n"
    installed_sandbox.run_cli("reserve", "--weekly", "20%")
    assert installed_sandbox.run_cli("reserve", "--five-hour", "7.5").stdout == (
        "Reserved for you: 7.5% of the 5-hour window and 20% of the weekly window.\n"
    )
    installed_sandbox.run_cli("reserve", "--five-hour", "0")
    assert json.loads(config_path.read_text()) == other_keys | {"reserveWeeklyPercent": 20}
    assert UNENFORCED not in installed_sandbox.run_cli("status").stdout
    assert "not both" in installed_sandbox.run_cli("reserve", "--clear", "--weekly=5", expected_exit_code=2).stderr
    assert installed_sandbox.run_cli("reserve", "--clear").stdout == "No reserve is set.\n"
    assert json.loads(config_path.read_text()) == other_keys


@pytest.mark.parametrize("text", ["-1", "100", "nan", "inf", "abc", ""])
def test_reserve_rejects_invalid_percentage(sandbox, text):
    config_text = (sandbox.home / ".claude-restarter.json").read_text()
    result = sandbox.run_cli("reserve", "--five-hour", "10", "--weekly", text, expected_exit_code=2)
    assert "--weekly" in result.stderr and f"from 0 to 99, got {text!r}" in result.stderr
    assert (sandbox.home / ".claude-restarter.json").read_text() == config_text


def run_warning_hook(sandbox):
    result = sandbox.run_command(sys.executable, "-m", "claude_restarter.launch.usage_hook", "warn")
    assert (result.returncode, result.stderr) == (0, "")


def test_warning_is_sent_once_for_each_window(sandbox, now):
    list_notifications = sandbox.record_notifications()
    steps = [(89, HOUR, 10), (90, HOUR, 10), (95, HOUR + 20, 10), (96, HOUR, 91), (92, 6 * HOUR, 93)]
    for index, (five_hour, resets_in, weekly) in enumerate(steps):
        windows = {"five_hour": (five_hour, now + resets_in), "seven_day": (weekly, now + 80 * HOUR)}
        write_readings(sandbox, build_reading(now - 10 + index, **windows))
        run_warning_hook(sandbox)
    assert [(each["kind"], each["used_percent"]) for each in list_notifications()] == [
        ("five_hour", 90),
        ("seven_day", 91),
        ("five_hour", 92),
    ]


@pytest.mark.parametrize(("percent", "resets_in"), [(0, HOUR), (90, -60)], ids=["turned off", "window has reset"])
def test_warning_is_not_sent(sandbox, now, percent, resets_in):
    sandbox.write_config(notifyCommand=["touch", str(sandbox.home / "notified")], usageWarningPercent=percent)
    write_readings(sandbox, build_reading(now - 120, five_hour=(99, now + resets_in)))
    run_warning_hook(sandbox)
    assert not (sandbox.home / "notified").exists()


def test_order_sets_shows_and_clears_and_rejects_invalid_names(sandbox, state_directory):
    for session_id, name in [("3f2a", "billing"), ("7c1d", "api")]:
        (sandbox.home / name).mkdir()
        sessions.save_record(build_record(session_id, cwd=str(sandbox.home / name)))
    no_order_output = sandbox.run_cli("order").stdout
    assert no_order_output.startswith("No order is set")
    output = sandbox.run_cli("order", "api", "3f2a").stdout
    assert "1. api (7c1d" in output and "2. billing (3f2a" in output
    assert "could not find a session 'site'" in sandbox.run_cli("order", "api", "site", expected_exit_code=1).stderr
    assert (
        "'7c1d' names a session for the second" in sandbox.run_cli("order", "api", "7c1d", expected_exit_code=2).stderr
    )
    assert "not both" in sandbox.run_cli("order", "api", "--clear", expected_exit_code=2).stderr
    assert sandbox.run_cli("order").stdout == output
    assert sandbox.run_cli("order", "--clear").stdout == sandbox.run_cli("order").stdout == no_order_output


def test_usage_counts_conversations_before_clear_as_one_session(sandbox, state_directory, now):
    sessions.save_record(build_record(id="c21a", conversation_id="cleared", earlier_conversation_ids=("billing",)))
    for index, (name, cost_usd) in enumerate([("billing", 3), ("api", 4), ("cleared", 3)]):
        write_readings(sandbox, build_reading(now - 90 + index, cost_usd, five_hour=(9, now + HOUR)), name=name)
    (account,) = load_usage(sandbox)["accounts"]
    assert [(each["conversation_id"], each["share_percent"]) for each in account["sessions"]] == [
        ("cleared", 60),
        ("api", 40),
    ]


def test_usage_fits_narrow_terminal(sandbox, now):
    sandbox.write_config(reserveWeeklyPercent=20)
    write_usage(sandbox, now)
    terminal = sandbox.open_terminal(columns=40)
    terminal.send_line("claude-restarter usage")
    terminal.wait_for_text("billing 100%")
    lines = terminal.capture_screen().splitlines()
    assert max(map(len, lines)) <= 40
    assert lines[1].endswith("42%") and lines[2].startswith("  resets ")
