import json
import shlex

import pytest

from claude_restarter.claude.arguments import (
    Arguments,
)
from claude_restarter.claude.permissions import redact_arguments


def test_redaction_drops_prompts_and_secrets():
    command = (
        """task --settings=' {"a":1}' --mcp-config f.json '{}' --agents a.json --system-prompt be --new-token t --ide"""
    )
    kept, dropped = redact_arguments(Arguments(shlex.split(command)))
    assert kept == ["--mcp-config", "f.json", "--agents", "a.json", "--ide"]
    assert dropped == ["--settings", "--mcp-config", "--system-prompt", "--new-token"]
    rules = [
        "--allowedTools",
        "Bash(npm run:*) Edit",
        "Bash(curl -H 'Token: t' *)",
        "--add-dir",
        "../a b",
        "fix the bug",
    ]
    kept = ["--allowedTools", "Bash(npm run:*) Edit", "--add-dir", "../a b"]
    assert redact_arguments(Arguments(rules)) == (kept, ["--allowedTools", "--add-dir"])


@pytest.mark.parametrize(
    ("command", "kept", "dropped"),
    [
        ("-xtoken --rc 'fix the bug'", [], ["-x", "--rc"]),
        ("--disallowedTools Edit 'Bash(login key=1)'", ["--disallowedTools", "Edit"], ["--disallowedTools"]),
        ("--settings /dev/stdin --managed-settings {}", [], ["--settings", "--managed-settings"]),
        ("--settings=s.json --add-dir .. /a", ["--settings=/start/s.json", "--add-dir", "/start/..", "/a"], []),
        ("--tools '' --setting-sources ''", ["--tools", "", "--setting-sources", ""], []),
    ],
)
def test_redaction_keeps_public_values_and_resolves_paths(command, kept, dropped):
    assert redact_arguments(Arguments(shlex.split(command)), "/start") == (kept, dropped)


DENY_SETTINGS = {"permissions": {"deny": ["Bash(rm *)"], "defaultMode": "plan"}}


@pytest.mark.parametrize(
    ("settings", "kept", "dropped"),
    [
        (DENY_SETTINGS, DENY_SETTINGS, []),
        (DENY_SETTINGS | {"env": {"KEY": "secret"}}, DENY_SETTINGS, ["--settings (in part)"]),
        ({"permissions": {"allow": ["Bash"]}}, {}, ["--settings (in part)"]),
        ({"permissions": {"deny": ["Bash(curl https://key@host)"]}}, None, ["--settings"]),
        (DENY_SETTINGS | {"hooks": {}}, None, ["--settings"]),
        ({"sandbox": {"enabled": True}}, None, ["--settings"]),
        ({"env": {"CLAUDE_CODE_RESTRICTED": "1"}}, None, ["--settings"]),
        ({"permissions": {"deny": [1]}}, None, ["--settings"]),
    ],
)
def test_redaction_keeps_only_restrictions_of_inline_settings(settings, kept, dropped):
    command_line = [] if kept is None else ["--settings", json.dumps(kept)]
    assert redact_arguments(Arguments(["--settings", json.dumps(settings)])) == (command_line, dropped)


def test_hidden_flags_do_not_consume_prompt_or_store_inline_text():
    inline = ["--sandbox-settings", '{"key": "secret"}', "--host-provided-context", "secret"]
    stored = ["--host-env-names", "A,B", "--host-provided-context-file", "/context", "--ignore-persisted-trust"]
    arguments = Arguments([*inline, *stored, "fix it"])
    assert (arguments.operands, redact_arguments(arguments)) == (["fix it"], (stored, inline[::2]))
