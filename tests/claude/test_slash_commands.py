"""Slash commands in the transcript, in the format of Claude Code 2.1.361."""

from datetime import UTC
from functools import reduce

import pytest

from claude_restarter.claude.messages import CommandOutcome, find_refusal, get_command_name, hash_text
from claude_restarter.claude.transcript import RecordKind, Transcript, apply_record
from support.records import BANNER, build_answer, build_prompt, build_system_record

OWN_ORIGIN = {"origin": {"kind": "plugin", "name": "restarter"}}


def read_after_answer(*lines):
    return reduce(lambda state, line: apply_record(state, line, UTC), [build_answer(1), *lines], Transcript())


@pytest.mark.parametrize("fields", [OWN_ORIGIN, {}])
def test_custom_command_is_one_turn(fields):
    text = (
        "<command-message>audit</command-message>\n<command-name>/audit</command-name>\n<command-args>x</command-args>"
    )
    transcript = read_after_answer(build_prompt(5, text, **fields), build_prompt(5, "AUDIT x", isMeta=True, **fields))
    assert (transcript.last_record, transcript.prompts) == (RecordKind.PROMPT, ((5, hash_text("/audit x")),))


@pytest.mark.parametrize(
    ("output", "outcome", "resets_at"),
    [
        ("<local-command-stdout></local-command-stdout>", CommandOutcome.SUCCEEDED, None),
        ("<local-command-stderr>Error: No messages to compact</local-command-stderr>", CommandOutcome.SUCCEEDED, None),
        (f"<local-command-stderr>Shell command failed: {BANNER}</local-command-stderr>", CommandOutcome.FAILED, None),
        (
            f"<local-command-stderr>Error during compaction: {BANNER}</local-command-stderr>",
            CommandOutcome.FAILED,
            54e3,
        ),
    ],
)
def test_local_command_has_result_and_is_no_turn(output, outcome, resets_at):
    transcript = read_after_answer(
        build_prompt(40_000, "<local-command-caveat>…", isMeta=True, **OWN_ORIGIN),
        build_prompt(40_000, "<command-name>/compact</command-name>", **OWN_ORIGIN),
        build_system_record(40_000, content=output),
    )
    result = transcript.command_result
    assert (transcript.last_record, transcript.stop) == (RecordKind.ANSWER, None)
    assert (result.name, result.outcome, result.stop and result.stop.resets_at) == ("compact", outcome, resets_at)


def test_only_own_commands_compact_and_clear_are_allowed():
    sources = {"audit": "user", "team:lint": "plugin", "compact": "builtin", "clear": "builtin", "model": "builtin"}
    assert [name for name in [*sources, "audi"] if find_refusal(name, sources)] == ["model", "audi"]


def test_path_is_no_command():
    assert list(map(get_command_name, ["/audit\nx", "/etc/hosts is wrong", "see /audit"])) == ["audit", None, None]
