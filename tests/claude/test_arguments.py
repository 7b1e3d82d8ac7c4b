import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from claude_restarter.claude.arguments import (
    KNOWN_OPTIONS,
    LEADING_COMMANDS,
    SHORT_OPTIONS,
    SUBCOMMANDS,
    Arguments,
    serialize_options,
)
from claude_restarter.claude.permissions import redact_arguments


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("", True),
        ("'update the docs'", True),
        ("--model mcp", True),
        ("-p update", True),
        ("-- update", True),
        ("--append-system-prompt --help", True),
        ("mcp add x -p 80", False),
        ("--model haiku update", False),
        ("-cv", False),
        ("--tmux=classic", False),
        ("task --bg", False),
        ("project purge", False),
        ("--model haiku sandbox status", False),
        ("sync", False),
        ("--model haiku sync", True),
        ("self-hosted-runner -p 80", False),
        ("--dangerously-skip-permissions daemon run", False),
        ("--advisor sandbox", True),
        ("--enable-auto-mode mcp list", False),
        ("--init-only", False),
        ("--remote 'a task'", False),
        ("--chrome-native-host", False),
    ],
)
def test_is_conversation_excludes_subcommands_and_utility_flags(command, expected):
    assert Arguments(shlex.split(command)).is_conversation() is expected


@pytest.mark.parametrize(
    ("command", "is_piped", "expected"),
    [
        ("-p task --model haiku", False, "--print --model haiku"),
        ("-pc task", False, "--print"),
        ("-prID task", False, "--print"),
        ("-p --resume ID --fork-session --session-id X -w tree task", False, "--print"),
        ("task --allowedTools Bash Edit -p", False, "--allowedTools Bash Edit --print"),
        ("-p --add-dir=a task", False, "--print --add-dir=a"),
        ("-p -- --task", False, "--print"),
        ("-p --new value task", False, "--print --new value"),
        ("-p --new task", False, "--print --new"),
        ("-p --new value", True, "--print --new value"),
        ("-p --new 'a long task' --newer 3", True, "--print --new --newer 3"),
        ("-p task --new a b --model haiku", False, "--print --new a b --model haiku"),
        ("-p --new a b -- task", False, "--print --new a b"),
        ("-p --new -5 -xvalue -d2e task", False, "--print --new -5 -xvalue -d2e"),
        ("-p --thinking disabled --channels a b --prefill text", True, "--print --thinking disabled --channels a b"),
    ],
)
def test_persistent_options_exclude_prompt_and_first_run_options(command, is_piped, expected):
    assert serialize_options(Arguments(shlex.split(command)).select_persistent_options(is_piped)) == expected.split()


@pytest.mark.parametrize(
    ("command", "prompt", "expected"),
    [
        ("--new task", "task", ["--new"]),
        ("--new task", "task\npiped", ["--new"]),
        ("--new task", "task that was piped", ["--new", "task"]),
        ("--new 'a long value' task", "task", ["--new", "a long value"]),
        ("--new task --newer 'a long value'", "task", ["--new", "--newer", "a long value"]),
        ("--new a b", "piped", ["--new", "a", "b"]),
    ],
)
def test_recorded_prompt_is_removed_from_values_of_unknown_option(command, prompt, expected):
    assert serialize_options(Arguments(shlex.split(command)).select_persistent_options(True, prompt)) == expected


@given(
    st.lists(
        st.sampled_from([*sorted(KNOWN_OPTIONS), "--", "-", "-pc", "-x", "--x=", "/dev/fd/7"]) | st.text(max_size=4)
    )
)
def test_prompt_after_double_dash_is_never_persisted(command_line):
    arguments = Arguments([*command_line, "value", "--", "THE PROMPT"])
    assert "THE PROMPT" not in serialize_options(arguments.select_persistent_options()) + redact_arguments(arguments)[0]


def test_option_tables_cover_claude_code_help(sandbox):
    options, _, commands = sandbox.run_command("claude", "--help").stdout.partition("Commands:")
    assert set(re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", options)) <= KNOWN_OPTIONS
    assert dict(re.findall(r"(?m)^  -(\w), (--[\w-]+)", options)) == SHORT_OPTIONS
    assert set(re.findall(r"(?m)^  ([a-z-]+)", commands)) <= SUBCOMMANDS | LEADING_COMMANDS
