import json
import shlex
from datetime import UTC, datetime

import pytest

from claude_restarter.claude import layouts, permissions
from claude_restarter.claude.arguments import Arguments, serialize_options
from claude_restarter.claude.permissions import parse_deny_rules
from claude_restarter.claude.runtime import ObservedMode
from claude_restarter.claude.summary import TranscriptSummary, summarize_transcript
from support.screens import build_capture, read_capture


def build_summary(*records, since=0):
    """Summarize `records`, which get the timestamps 1, 2, 3 and so on."""
    times = [datetime.fromtimestamp(index + 1, UTC).isoformat() for index in range(len(records))]
    timed = [
        record if record["type"] == "permission-mode" else record | {"timestamp": time}
        for record, time in zip(records, times, strict=True)
    ]
    return summarize_transcript(["damaged", *(json.dumps(record).encode() for record in timed)], since)


def build_prompt(mode=None, text="work", **fields):
    return {"type": "user", "message": {"content": text}, "permissionMode": mode} | fields


def build_attachment(kind, **fields):
    return {"type": "attachment", "attachment": {"type": kind} | fields}


def parse_options(command):
    return Arguments(shlex.split(command)).options


PLAN_MODE_ENTERED = build_prompt(toolUseResult={"message": "Entered plan mode. You should now"})
MODE_SWITCHED = {"type": "permission-mode", "permissionMode": "plan"}


@pytest.mark.parametrize(
    ("records", "observed", "expected"),
    [
        ([build_prompt("auto")], ObservedMode("auto", 0), "auto"),
        ([build_prompt("auto")], ObservedMode("plan", 5), "plan"),
        ([build_prompt("plan")], ObservedMode("auto", 5), "auto"),
        ([build_prompt("auto")], ObservedMode("plan", 0), "plan"),
        ([build_prompt("auto"), PLAN_MODE_ENTERED], ObservedMode("auto", 0), "plan"),
        ([build_prompt("auto"), build_attachment("plan_mode")], ObservedMode("auto", 0), "plan"),
        (
            [build_prompt("auto"), build_prompt(text="<command-name>/plan</command-name>")],
            ObservedMode("auto", 0),
            "plan",
        ),
        ([build_prompt("auto"), MODE_SWITCHED], ObservedMode("auto", 5), "plan"),
        (
            [build_prompt("auto"), build_attachment("plan_mode") | {"isSidechain": True}],
            ObservedMode("auto", 0),
            "auto",
        ),
        ([build_prompt("plan"), build_attachment("plan_mode_exit")], ObservedMode("auto", 0), "default"),
        ([build_prompt("auto"), build_attachment("plan_mode_exit")], ObservedMode("auto", 0), "auto"),
        ([build_prompt("bypassPermissions")], None, "default"),
        ([build_prompt("dontAsk")], None, "dontAsk"),
        ([build_prompt("a new one")], None, "a new one"),
        ([], None, "default"),
    ],
)
def test_interactive_mode_is_narrowest_when_ambiguous(records, observed, expected):
    assert (
        permissions.get_interactive_mode(
            parse_options("--dangerously-skip-permissions"), build_summary(*records), observed
        )
        == expected
    )


def test_recorded_mode_excludes_earlier_process():
    assert build_summary(build_prompt("bypassPermissions"), build_prompt(text="/review"), since=2).recorded_mode is None


@pytest.mark.parametrize(
    ("capture", "expected"),
    [
        (read_capture("fullscreen-fresh"), "auto"),
        (read_capture("classic-permission-prompt"), None),
        (read_capture("fullscreen-limit-menu"), None),
        ("──\n❯\n──\n  a status line\n  ⏸ plan mode on (shift+tab to cycle)\n\n", "plan"),
        ("──\n❯\n──\n  -- INSERT -- ⏵⏵ accept edits on", "acceptEdits"),
        ("──\n❯\n──\n  ⏸ manual mode on · ? for shortcuts", "default"),
        ("──\n>\n──\n  ? for shortcuts", "default"),
        ("● It says\n  ⏵⏵ bypass permissions on\n──\n❯\n──\n", None),
    ],
    ids=range(8),
)
def test_mode_is_parsed_from_footer(capture, expected):
    assert layouts.parse_footer_mode(capture) == expected


def test_footer_without_mode_only_narrows_mode():
    observed = layouts.update_observed_mode(None, "──\n  ⏵⏵ auto mode on", 5)
    assert layouts.update_observed_mode(observed, "──\n  ⏵⏵ auto mode on", 9) == ObservedMode("auto", 5)
    assert layouts.update_observed_mode(observed, "──\n  a status line", 9) == ObservedMode("default", 0)
    assert layouts.update_observed_mode(ObservedMode("plan", 5), "──\n  a list", 9) == ObservedMode("plan", 0)


def test_applied_mode_replaces_conflicting_flags():
    options = parse_options("--dangerously-skip-permissions --permission-mode plan --model haiku")
    assert serialize_options(permissions.apply_mode(options, "plan")) == [
        "--model",
        "haiku",
        "--permission-mode",
        "plan",
    ]
    assert permissions.apply_mode(options, "bypassPermissions") == permissions.apply_mode(options, None) == options


def test_command_rules_apply_only_to_their_turn():
    rules = build_attachment("command_permissions", allowedTools=["Write"], disallowedTools=["Bash"], model="haiku")
    arguments = serialize_options(
        permissions.update_turn_options(parse_options("--model opus"), build_summary(build_prompt(text="/go"), rules))
    )
    assert arguments == ["--disallowedTools=Bash", "--allowedTools=Write", "--model", "haiku"]
    assert permissions.update_turn_options([], build_summary(build_prompt(text="/go"), rules, build_prompt())) == []


@pytest.mark.parametrize(
    ("stored", "dropped", "overrides", "expected", "required"),
    [
        ("--allowedTools Bash", ["--settings"], "", "--allowedTools Bash", ["--settings"]),
        ("--settings old.json", ["--settings"], "--settings {}", "--settings {}", []),
        ("", ["--disallowed-tools"], "--disallowedTools Bash", "--disallowedTools Bash", []),
        ("--disallowedTools A", [], "--disallowedTools B", "--disallowedTools A --disallowedTools B", []),
        ("", ["--new", "--tools", "--agents", "--allowedTools"], "", "", ["--new", "--tools", "--agents"]),
        ("", ["--mcp-config", "--message", permissions.PARTIAL_SETTINGS], "", "--strict-mcp-config", []),
        ("", ["--append-system-prompt"], "", "", ["--append-system-prompt"]),
        ("--dangerously-skip-permissions", [], "--permission-mode plan", "--permission-mode plan", []),
    ],
)
def test_dropped_restrictions_are_restored_or_required(stored, dropped, overrides, expected, required):
    restored, missing = permissions.restore_options(
        parse_options(stored), dropped, parse_options(overrides), TranscriptSummary()
    )
    assert (serialize_options(restored), permissions.select_restricting_flags(missing)) == (expected.split(), required)


def test_environment_is_restored_without_widening_variables():
    original = {"CLAUDE_CODE_RESTRICTED": "1", "CLAUDE_CODE_SHELL_PREFIX": "jail --key secret", "API_KEY": "1"}
    stored = permissions.redact_environment(original)
    assert stored == {"CLAUDE_CODE_RESTRICTED": "1", "CLAUDE_CODE_SHELL_PREFIX": None}
    current = {"CLAUDE_CODE_SIMPLE": "1", "CLAUDE_CODE_DISABLE_CRON": "1"}
    assert permissions.restore_environment(current, stored) == {
        "CLAUDE_CODE_DISABLE_CRON": "1",
        "CLAUDE_CODE_RESTRICTED": "1",
    }
    assert permissions.find_missing_variables(current, stored) == ["CLAUDE_CODE_SHELL_PREFIX"]
    assert permissions.find_missing_variables(original, stored) == []
    assert permissions.restore_environment(current, None) == current


@pytest.mark.parametrize("symbol", ["⏵⏵ ", "►► ", "▶ ", ">> ", "\ue0b0 ", ""])
@pytest.mark.parametrize(("name", "expected"), [("auto mode", "auto"), ("accept edits", "acceptEdits")])
def test_footer_symbol_does_not_affect_mode(symbol, name, expected):
    assert (
        layouts.parse_footer_mode(build_capture("❯ go", footer=f"{symbol}{name} on (shift+tab to cycle)")) == expected
    )


def test_mode_is_not_read_from_conversation_or_status_line():
    assert layouts.parse_footer_mode(build_capture("  ►► auto mode on", footer="auto mode is my favourite")) is None


def test_mode_is_read_in_screen_reader_layout():
    capture = read_capture("ax-limit-prompt").replace("manual mode on", "accept edits on")
    assert layouts.parse_footer_mode(capture) == "acceptEdits"


def test_startup_cost_record_is_not_final_cost():
    cost = {"type": "cost-state", "totalCostUSD": 0, "totalAPIDuration": 0, "modelUsage": {}, "startTime": 1000}
    response = {"type": "assistant", "message": {"id": "a", "model": "m", "content": [], "usage": {}}}
    assert build_summary(build_prompt(), cost, response, since=1).final_cost == {}
    assert (
        build_summary(build_prompt(), cost, response, cost | {"totalCostUSD": 2}, since=1).final_cost["total_cost_usd"]
        == 2
    )


def test_other_footer_row_cannot_widen_mode():
    footer = "⏸ plan mode on\n  ◯ bypass permissions on staging"
    assert layouts.parse_footer_mode(build_capture("❯ go", footer=footer)) == "plan"


@pytest.mark.parametrize(
    ("definition", "expected"),
    [
        ("---\ndisallowed-tools: Bash(git push:*), Edit\nmodel: haiku\n---\n", ["Bash(git push:*)", "Edit"]),
        ('---\r\ndisallowed-tools: ["Bash", mcp__db__*]\r\n---\r\n', ["Bash", "mcp__db__*"]),
        ("---\ndisallowed-tools:\n  - Bash\n- Write\nname: tidy\n---\n", ["Bash", "Write"]),
        ("---\nname: tidy\n---\ndisallowed-tools: Bash\n", []),
    ],
)
def test_deny_rules_are_parsed_from_frontmatter(definition, expected):
    assert parse_deny_rules(definition) == expected


@pytest.mark.parametrize(
    ("entry", "expected_rules"),
    [
        ("disallowed-tools:\n  - Write\n\n  - Bash", ["Write", "Bash"]),
        ("disallowed-tools:\r\n  - Write\r\n\r\n  - Bash\r", ["Write", "Bash"]),
        ("disallowed-tools:\n# not Read\n- Write", ["Write"]),
        ('disallowed-tools: "*"', ["*"]),
        ('"disallowed-tools": Write', ["Write"]),
        ("disallowed-tools: 'Bash(echo $(x) # *)'", ["Bash(echo $(x) # *)"]),
        ("disallowed-tools: Write # not Read or Bash", ["Write"]),
    ],
)
def test_deny_rules_are_parsed_in_each_yaml_form(entry, expected_rules):
    assert parse_deny_rules(f"---\n{entry}\nmodel: haiku\n---\nText") == expected_rules
