from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import asdict

from claude_restarter.claude.layouts import parse_screen
from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.claude.screen import Focus, StashState
from claude_restarter.claude.tracking import TurnState
from support.screens import (
    SCREENS_DIRECTORY,
    build_banner_capture,
    build_capture,
    read_capture,
    read_table,
    take_snapshot,
)

LIMIT = "You've hit your limit · resets 3pm (UTC)"
RED, PLAIN = "\x1b[31m", "\x1b[0m"


@pytest.mark.parametrize(
    "row", read_table("index.tsv") + read_table("banners.tsv"), ids=lambda row: row.get("file") or row["text"]
)
def test_capture_yields_labelled_stop_and_reset(row):
    capture = read_capture(row["file"]) if "file" in row else build_banner_capture(row["text"])
    snapshot = take_snapshot(capture, datetime.fromisoformat(row["captured_at"]).timestamp(), ZoneInfo(row["zone"]))
    if row["stop"] == "any":
        assert (
            snapshot.screen.focus is not Focus.INPUT
            or snapshot.screen.is_scrolled_up
            or snapshot.auto_continue is AutoContinueState.CANCELLED
        )
        return
    assert (snapshot.stop.kind if snapshot.stop else "none") == row["stop"]
    expected = datetime.fromisoformat(row["resets_at"]).timestamp() if row["resets_at"] else None
    assert (snapshot.stop and snapshot.stop.resets_at) == expected


@pytest.mark.parametrize("row", read_table("index.tsv"), ids=lambda row: row["file"])
def test_capture_yields_labelled_focus_and_input_state(row):
    snapshot, label = take_snapshot(read_capture(row["file"])), row["reading"]
    focus_by_keyword = {
        "menu": Focus.LIMIT_MENU,
        "shell": Focus.SHELL_MODE,
        "dialog": Focus.PERMISSION,
        "no input": Focus.UNKNOWN,
    }
    assert snapshot.screen.focus is next(
        (focus for keyword, focus in focus_by_keyword.items() if keyword in label), Focus.INPUT
    )
    assert snapshot.screen.box.text == ("and then drop the old" if "draft" in label else "")
    assert snapshot.screen.is_working == (label == "working")
    assert snapshot.screen.is_scrolled_up == label.startswith("scrolled")
    states_by_keyword = {
        "by itself": AutoContinueState.COUNTING,
        "for Enter": AutoContinueState.ASKS,
        "cancelled": AutoContinueState.CANCELLED,
    }
    assert snapshot.auto_continue is next(
        (state for keyword, state in states_by_keyword.items() if keyword in label), AutoContinueState.NONE
    )


@pytest.mark.parametrize(
    ("name", "focus", "stop", "expected_fields"),
    [
        ("fullscreen-usage-open", Focus.USAGE_PANEL, "limit", {}),
        ("fullscreen-status-open", Focus.USAGE_PANEL, "limit", {}),
        ("fullscreen-config-open", Focus.UNKNOWN, ..., {}),
        ("fullscreen-model-picker", Focus.UNKNOWN, ..., {}),
        ("fullscreen-history-search", Focus.UNKNOWN, ..., {}),
        ("fullscreen-agents-view", Focus.AGENTS, None, {}),
        ("fullscreen-agent-view", Focus.OTHER_INPUT, None, {}),
        ("fullscreen-footer-focus", Focus.OTHER_INPUT, None, {}),
        ("fullscreen-status-short", Focus.USAGE_PANEL, "limit", {}),
        ("2.0.76-status", Focus.USAGE_PANEL, ..., {}),
        ("2.1.233-status", Focus.USAGE_PANEL, ..., {}),
        ("2.1.233-usage", Focus.USAGE_PANEL, ..., {}),
        ("2.0.76-config-open", Focus.UNKNOWN, ..., {}),
        ("2.1.233-config-open", Focus.UNKNOWN, ..., {}),
        ("fullscreen-narrow-page-up", Focus.INPUT, None, {"is_scrolled_up": True}),
        ("fullscreen-own-fired", Focus.INPUT, None, {"is_working": True}),
        ("fullscreen-help", Focus.INPUT, "limit", {}),
        ("fullscreen-long-message", Focus.INPUT, None, {"has_rows_above": True}),
        ("fullscreen-vim-stash", Focus.INPUT, None, {"stash": StashState.USED, "text": ""}),
        ("fullscreen-stash-and-draft", Focus.INPUT, "limit", {"stash": StashState.USED, "text": "second"}),
        ("classic-stash-and-draft", Focus.INPUT, "limit", {"stash": StashState.USED, "text": "second"}),
        ("2.1.233-stash-and-draft", Focus.INPUT, "limit", {"stash": StashState.USED, "text": "second"}),
        ("2.0.76-stash-and-draft", Focus.INPUT, "limit", {"stash": StashState.USED, "text": "second"}),
        ("fullscreen-subagent-limit", Focus.INPUT, "limit", {}),
        ("classic-subagent-limit", Focus.INPUT, "limit", {}),
        ("fullscreen-limit-after-tool", Focus.INPUT, "limit", {}),
        ("classic-limit-after-tool", Focus.INPUT, "limit", {}),
        ("classic-after-status", Focus.INPUT, "limit", {}),
        ("fullscreen-after-context", Focus.INPUT, None, {"is_working": True}),
        ("fullscreen-background-task", Focus.INPUT, None, {"has_background_task": True}),
        ("fullscreen-connection-lost", Focus.INPUT, "error", {"text": ""}),
        ("fullscreen-no-colour-overloaded", Focus.INPUT, "error", {"text": ""}),
        ("2.1.233-overloaded", Focus.INPUT, "error", {}),
        ("2.0.76-overloaded", Focus.INPUT, "error", {}),
        ("2.1.233-cleared", Focus.INPUT, None, {}),
        ("2.0.76-cleared", Focus.INPUT, None, {}),
        (
            "fullscreen-list-over-stash",
            Focus.INPUT,
            "limit",
            {"stash": StashState.HIDDEN, "may_show_completions": True},
        ),
        ("classic-list-over-stash", Focus.INPUT, None, {"stash": StashState.HIDDEN}),
        ("fullscreen-reopened-after-countdown", Focus.INPUT, "limit", {"countdown": AutoContinueState.NONE}),
        ("fullscreen-7-rows", Focus.INPUT, "limit", {"text": "…"}),
        ("fullscreen-8-rows-message", Focus.INPUT, "limit", {"stash": StashState.USED}),
        ("fullscreen-spend-menu", Focus.LIMIT_MENU, "limit", {}),
        ("classic-spend-menu", Focus.LIMIT_MENU, "limit", {}),
        ("fullscreen-enterprise-menu", Focus.LIMIT_MENU, "limit", {}),
        ("classic-enterprise-menu", Focus.LIMIT_MENU, "limit", {}),
        ("fullscreen-menu-paid-first", Focus.LIMIT_MENU, "limit", {}),
        ("2.1.233-resume-summary", Focus.SUMMARY_CHOICE, "limit", {}),
        ("fullscreen-notice-goal-limit", Focus.INPUT, "limit", {}),
        ("classic-notice-goal-529", Focus.INPUT, "error", {}),
        ("fullscreen-notice-background-shell", Focus.INPUT, "limit", {}),
        ("fullscreen-teammate-in-process", Focus.INPUT, "limit", {}),
        ("fullscreen-autocompact-limit", Focus.INPUT, "limit", {"text": ""}),
        ("ax-fresh", Focus.INPUT, None, {"text": ""}),
        ("ax-limit-prompt", Focus.INPUT, "limit", {"text": "", "stash": StashState.FREE}),
        ("ax-limit-menu", Focus.LIMIT_MENU, "limit", {}),
        ("ax-limit-draft", Focus.INPUT, "limit", {"text": "and then drop the old"}),
        ("ax-limit-multiline", Focus.INPUT, "limit", {"text": "first line\nsecond line\nthird line"}),
        ("ax-limit-stash", Focus.INPUT, "limit", {"stash": StashState.USED}),
        ("ax-limit-shell-mode-text", Focus.SHELL_MODE, None, {}),
        ("ax-limit-then-working", Focus.INPUT, None, {"is_working": True}),
        ("ax-retrying", Focus.INPUT, None, {"is_working": True}),
        ("ax-native-waiting", Focus.INPUT, "limit", {"countdown": AutoContinueState.COUNTING}),
        ("ax-overloaded", Focus.INPUT, "error", {}),
        ("ax-agent-limit", Focus.INPUT, "limit", {}),
        ("ax-permission-prompt", Focus.PERMISSION, None, {}),
        ("ax-exited", Focus.UNKNOWN, None, {}),
        ("ax-banner-in-answer-last-line", Focus.INPUT, None, {}),
        ("ax-banner-in-shell-output", Focus.INPUT, None, {}),
        ("ax-banner-in-tool-output", Focus.INPUT, None, {}),
    ],
)
def test_unindexed_capture_yields_expected_fields(name, focus, stop, expected_fields):
    snapshot = take_snapshot(read_capture(name))
    assert snapshot.screen.focus is focus
    assert stop is ... or (snapshot.stop and snapshot.stop.kind) == stop
    fields = asdict(snapshot.screen) | {
        "text": snapshot.screen.box.text,
        "has_rows_above": snapshot.screen.box.rows_above > 0,
    }
    assert {field: fields[field] for field in expected_fields} == expected_fields


@pytest.mark.parametrize(
    ("conversation", "is_limit"),
    {
        "under the prompt": (["❯ go", f"  ⎿  {LIMIT}"], True),
        "under a skill": (["❯ /review", f"  ⎿  {LIMIT}"], True),
        "with the macOS bullet": (["❯ go", "", "⏺ Bash(ls)", "  ⎿  a", f"  ⎿  {LIMIT}"], True),
        "before a survey": (["❯ go", f"  ⎿  {LIMIT}", "", "● How is Claude doing this session?", "  1: Bad"], True),
        "before a shell command": (["❯ go", f"  ⎿  {LIMIT}", "", "! ls", "  ⎿  a"], True),
        "above a notice": (["❯ go", f"  ⎿  {LIMIT}", "", f"{RED}● Remote Control disconnected{PLAIN}"], True),
        "of a /compact": (["❯ /compact", f"  ⎿  Error during compaction: {LIMIT}"], False),
        "a tool's output": (["❯ go", "", "● Bash(cat x)", f"  ⎿  {RED}{LIMIT}{PLAIN}"], False),
        "a shell command's output": (["! cat x", f"  ⎿  {LIMIT}"], False),
        "quoted in an answer": ([f"{RED}❯{PLAIN} go", "", "● It looks like:", "", f"  ⎿  {LIMIT}"], False),
        "in a prompt": ([f"❯ {LIMIT}"], False),
        "an earlier turn": (["❯ go", f"  ⎿  {LIMIT}", "", "❯ again", "  ⎿  Interrupted"], False),
        "an earlier session": (["❯ go", f"  ⎿  {LIMIT}", "$ claude", " ▐▛███▛█   Claude Code v2.1.358"], False),
        "a full context": (["❯ go", "  ⎿  Context limit reached · /compact or /clear to continue"], False),
    }.values(),
)
def test_banner_is_limit_only_in_banner_position(conversation, is_limit):
    stop = take_snapshot(build_capture(*conversation)).stop
    assert (stop is not None and stop.kind == "limit") == is_limit


@pytest.mark.parametrize("name", ["at-list", "slash-draft-over-long", "pageup2-long", "transcript-view-up"])
def test_obscured_last_turn_is_not_treated_as_ended(name):
    assert take_snapshot(read_capture(f"fullscreen-{name}")).turn is TurnState.OUT_OF_SIGHT


def test_draft_scrolled_out_of_view_is_detected():
    assert parse_screen(read_capture("fullscreen-blank-tail-80x24")).box.text


def test_question_with_limit_menu_title_is_permission_prompt():
    rows = ["─" * 60, "  What do you want to do?", "  ❯ 1. Stop", "    2. Type something.", "    3. Chat about this"]
    assert parse_screen("\n".join(rows)).focus is Focus.PERMISSION


def test_shell_prompt_is_not_screen_reader_input():
    assert parse_screen("you: go\nmanual mode on\n$").focus is Focus.INPUT
    assert parse_screen("$ ls\nnotes\n$").focus is Focus.UNKNOWN
    assert parse_screen("you: go\nmanual mode on\n$", cursor=(0, 0)).focus is Focus.UNKNOWN


@pytest.mark.parametrize(("column", "before_cursor", "stash"), [(13, "続け @x y", "FREE"), (9, "続け @x", "HIDDEN")])
def test_cursor_determines_preceding_text_and_completion_list(column, before_cursor, stash):
    screen = parse_screen(build_capture(box="続け @x y  z"), cursor=(2, column))
    assert (screen.box.before_cursor.rstrip(), screen.stash.name) == (before_cursor, stash)


def test_stale_box_above_shell_prompt_has_no_focus():
    assert parse_screen(read_capture("classic-limit-prompt").rstrip() + "\nuser$ ").focus is Focus.UNKNOWN


def test_answer_taller_than_pane_ends_turn():
    assert take_snapshot(build_capture(*["  a line of the answer"] * 20)).turn is TurnState.ENDED
    assert (
        take_snapshot(build_capture(*["     a line of a local command's output"] * 20)).turn is TurnState.OUT_OF_SIGHT
    )


@pytest.mark.parametrize(
    "box", ["\x1b[7ma\x1b[0m", "\x1b[7ma\x1b[0mbc", "a\x1b[2m suggestion\x1b[0m", "\n  second line"]
)
def test_typed_text_is_not_mistaken_for_placeholder(box):
    assert parse_screen(build_capture(box=box)).box.text


ROWS = sorted({line for path in sorted(SCREENS_DIRECTORY.glob("*.ansi")) for line in path.read_text().split("\n")})


@given(st.lists(st.sampled_from(ROWS) | st.text(max_size=20) | st.text("⎿●❯─ \x1b[0;7m\n", max_size=9), max_size=25))
def test_arbitrary_capture_parses_and_input_focus_requires_box(rows):
    capture = "\n".join(rows)
    assert take_snapshot(capture).screen.focus is not Focus.INPUT or "─" in capture or "\n$" in capture


@pytest.mark.parametrize("text", ["5-hour limit · resumes 15:00", "held: usage limit reached · esc to interrupt"])
@pytest.mark.parametrize("conversation", [["❯ go", "", "● All done."], ["❯ go", f"  ⎿  {LIMIT}"]])
def test_footer_row_of_mod_is_ignored(conversation, text):
    capture = build_capture(*conversation, footer=f"⚠ restarter: {text}\n  ? for shortcuts")
    assert take_snapshot(capture) == take_snapshot(build_capture(*conversation))


@pytest.mark.parametrize("bullet", ["∷", "●"])
@pytest.mark.parametrize(("last_row", "turn"), [("● All done.", TurnState.ENDED), (f"  ⎿  {LIMIT}", TurnState.STOPPED)])
def test_output_rows_of_mod_do_not_change_last_turn(bullet, last_row, turn):
    output_rows = ["", f"{bullet} restarter: Queued for 3f2a (~/project):", "", f"{bullet} restarter:   1. {LIMIT}"]
    snapshot = take_snapshot(build_capture("❯ go", last_row, *output_rows))
    assert (snapshot.turn, snapshot.stop) == (turn, take_snapshot(build_capture("❯ go", last_row)).stop)
