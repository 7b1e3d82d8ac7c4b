"""`then`: queue messages for a conversation, and list, edit, pause or remove them."""

import re
import shlex
import sys
from copy import replace

import click

from claude_restarter import paths
from claude_restarter.claude.messages import get_command_name
from claude_restarter.cli import selection, validation
from claude_restarter.cli.parsing import (
    DueTime,
    TextCommand,
    at_option,
    check_option,
    get_single_value,
    parse_due_time,
    read_message_argument,
)
from claude_restarter.cli.queue_editor import edit_queue
from claude_restarter.cli.selection import (
    choose_queue_session,
    find_session,
    list_queue_views,
    load_sessions,
    wait_for_target,
)
from claude_restarter.cli.summaries import format_queued_message, format_task
from claude_restarter.errors import EXIT_FAILURE, RestarterError
from claude_restarter.formatting import escape_lines, escape_unprintable
from claude_restarter.monitor import claude_processes, control, discovery, mod
from claude_restarter.monitor.adoption import adopt_process, build_process_view
from claude_restarter.monitor.claude_processes import ClaudeProcess
from claude_restarter.monitor.conversation import ConversationTracker
from claude_restarter.monitor.resumability import ResumeChecker
from claude_restarter.monitor.texts import format_reason
from claude_restarter.monitor.views import SessionView
from claude_restarter.policy.reasons import Reason, SessionState
from claude_restarter.policy.state import Cancelled
from claude_restarter.store import messages, migrations

_SLASH_USAGE = "/then [--at TIME] [--first] MESSAGE, /then, /then --remove N, /then --pause or /then --clear"
_SLASH_ARGUMENTS = re.compile(
    r"""|--list|(?P<clear>--clear)|(?P<pause>--pause)|--remove[ =]+(?P<number>[1-9]\d{0,8})"""
    r"""|(?:(?P<first>--first)\s+"""
    r"""|--at[ =]+(?P<at>(?>"[^"]+"|'[^']+'|reset\b|(?:[A-Za-z]+ )?\d\S*(?: [ap]m\b)?|\S+))\s+){0,2}"""
    r"""(?!--(?:at|if|first|pause|edit|remove|clear|list|help)\b)(?P<text>.+)""",
    re.DOTALL,
)


@click.command("then", cls=TextCommand)
@click.argument("texts", metavar="[MESSAGE]...", nargs=-1)
@click.option(
    "-s", "--session", "selector", metavar="ID", multiple=True, callback=get_single_value,
    shell_complete=selection.complete_session, help="Its ID, name or directory.",
)  # fmt: skip
@at_option
@check_option
@click.option("--first", is_flag=True, help="Put the messages at the front of the queue.")
@click.option("--pause", is_flag=True, help="Hold the queue until `now`.")
@click.option("--edit", is_flag=True, help="Open the queue in $EDITOR.")
@click.option("-l", "--list", "show_list", is_flag=True, help="Show every queue. The default with no message.")
@click.option("--remove", type=click.IntRange(1), metavar="N", multiple=True, help="Remove message N. Repeatable.")
@click.option("--clear", is_flag=True, help="Remove all of a session's messages.")
def manage_queue(
    texts: tuple[str, ...],
    selector: str | None,
    at: DueTime | None,
    check: str | None,
    first: bool,
    pause: bool,
    edit: bool,
    show_list: bool,
    remove: tuple[int, ...],
    clear: bool,
) -> None:
    """Queue messages or slash commands. Each is sent once, after the turn before it has finished.

    The session is the one in this project or, outside any git repository, the only one there is. Put each message in
    quotes; - reads one from standard input.

    \b
    Examples:
      claude-restarter then 'fix the tests' /compact
      claude-restarter then --if 'pytest -q' 'open a PR' 'deploy it'
      claude-restarter then --at 3:30am -s billing 'start the migration'
    """
    if sum(map(bool, (texts or pause, edit, show_list, remove, clear))) > 1:
        raise click.UsageError("give messages or --pause, or one of --edit, --list, --remove and --clear")
    if (at or first or check is not None) and not texts:
        raise click.UsageError("--at, --if and --first apply to messages, and none was given")
    if texts or pause:
        _validate_quoting(texts)
        click.echo(queue_messages(selector, list(map(read_message_argument, texts)), at, check, first, pause))
    elif edit:
        click.echo(edit_session_queue(selector))
    elif remove or clear:
        _remove_messages(choose_queue_session(selector, list_queue_views(selector), "nothing is queued"), remove)
    else:
        _list_queues(selector)


def queue_messages(
    selector: str | None,
    texts: list[str],
    due_time: DueTime | None = None,
    check: str | None = None,
    is_first: bool = False,
    is_paused: bool = False,
) -> str:
    """Carry out `then` with `texts`, and return its output."""
    if check is not None:
        validation.validate_check(check)
    texts = list(map(validation.validate_message, texts))
    return _add_messages(texts, wait_for_target(selector), due_time, check, is_first, is_paused)


def edit_session_queue(selector: str | None) -> str:
    """Carry out `then --edit`, and return its output."""
    view = choose_queue_session(selector, list_queue_views(selector), "nothing is queued")
    return _publish_change(edit_queue(_require_current_monitor(view)))


@click.command("slash-then", hidden=True)
def run_slash_command() -> None:
    """Run /then for the Claude Code that is the parent process. Its arguments are on standard input."""
    try:
        _manage_own_queue(read_message_argument("-"))
    except RestarterError as error:  # The mod shows only standard output.
        click.echo(escape_lines(str(error)))
        sys.exit(EXIT_FAILURE)


def _manage_own_queue(arguments: str) -> None:
    config_dir = paths.get_config_dir_variable()
    if (process := claude_processes.wait_for_parent_process()) is None:
        raise RestarterError("nothing was queued: Claude Code has not reported its conversation ID")
    if (match := _SLASH_ARGUMENTS.fullmatch(arguments)) is None:
        raise RestarterError(f"nothing was changed; usage: {_SLASH_USAGE}; --if and --edit need a terminal")
    if match["text"] or match["pause"]:
        texts = [validation.validate_message(match["text"])] if match["text"] else []
        due_time = _parse_slash_time(match["at"].strip("'\"")) if match["at"] else None
        if (record := adopt_process(config_dir, process)) is None:
            raise RestarterError("nothing was queued: this session is not watched; see `claude-restarter doctor`")
        view = _apply_current_conversation(wait_for_target(record.id), process)
        click.echo(_add_messages(texts, view, due_time, None, bool(match["first"]), bool(match["pause"])))
        return
    view = discovery.find_session_of_process(process, load_sessions()) or build_process_view(config_dir, process)
    if match["clear"] or match["number"]:
        _remove_messages(_apply_current_conversation(view, process), (int(match["number"]),) if match["number"] else ())
    else:
        click.echo(_format_queue(_apply_current_conversation(view, process)))


def _parse_slash_time(text: str) -> DueTime:
    try:
        return parse_due_time(text)
    except (ValueError, OverflowError) as error:
        raise RestarterError(f"nothing was queued: could not use --at {text[:100]!r}: {error}") from error


def _apply_current_conversation(view: SessionView, process: ClaudeProcess) -> SessionView:
    """Just after /clear, the session's record still names the previous conversation."""
    tracker = ConversationTracker(paths.get_config_dir_variable(), process.pid, 0, view.conversation_id)
    return replace(view, conversation_id=tracker.refresh_conversation(None).id)


def _validate_quoting(texts: tuple[str, ...]) -> None:
    """Refuse what is probably one sentence that the shell has split."""
    arguments = [text for text in texts if text != "-"]
    if len(texts) - len(arguments) > 1:
        raise click.UsageError("- can be given only once")
    words = [each for each in arguments if len(each.split()) == 1]
    if len(words) > 1 and words == arguments and not all(map(get_command_name, words)):
        sentence = escape_unprintable(shlex.quote(" ".join(texts)))
        raise click.UsageError(
            f"nothing was queued: each argument is one message, so put a sentence in quotes: then {sentence}\n"
            "For several messages of one word each, run `then` once for each."
        )


def _add_messages(
    texts: list[str], view: SessionView, due_time: DueTime | None, check: str | None, is_first: bool, is_paused: bool
) -> str:
    if problem := _find_queue_problem(view):
        raise RestarterError(f"nothing was queued for {view.id}: {problem}")
    assert view.conversation_id and view.record
    validation.validate_commands(texts, view.record)
    due_at = validation.resolve_due_time(due_time, view.record.config_dir, view.conversation_id)
    hold = messages.PAUSE_HOLD if is_paused else None
    messages.add_messages(view.conversation_id, messages.create_messages(texts, due_at, check), is_first, hold)
    mod.set_pending_marker(view.conversation_id, True)
    return "\n".join(filter(None, [_publish_change(view), _describe_delay(view)]))


def _describe_delay(view: SessionView) -> str | None:
    """Return why nothing is sent to `view` until the user acts, or None."""
    if view.record and view.state is SessionState.INTERRUPTED:
        hint = ResumeChecker().format_hint(view.record)
        return escape_unprintable(f"It was interrupted, so nothing is sent until it is reopened: {hint}")
    if view.state in (SessionState.DISABLED, SessionState.UNWATCHED):
        command = "install" if view.status.reason is Reason.UNINSTALLED else "enable"
        return f"Nothing is sent before `claude-restarter {command}`."
    if view.pending_resume and isinstance(view.pending_resume.stage, Cancelled):
        return "Its work is stopped, so the queue is paused until that resumes; see `claude-restarter status`."
    return None


def _find_queue_problem(view: SessionView) -> str | None:
    """Return why no message can be queued for `view`, or None."""
    if view.state is SessionState.ENDED:
        return "it has ended"
    if view.status.reason is Reason.UNRECORDED:
        return "its record is not in the database; is the disk full?"
    if view.record is None:
        return format_reason(view)
    if view.has_outdated_monitor:
        return _describe_outdated_monitor(view)
    if view.is_headless and not view.is_task and not (view.record.instance and view.record.instance.accepts_messages):
        return "a claude -p gives one answer, and a run that saves nothing has no next turn; use claude-restarter run"
    return None if view.conversation_id else "Claude Code has not reported its conversation ID"


def _describe_outdated_monitor(view: SessionView) -> str:
    remedy = "`claude-restarter install` replaces it" if view.pane else "it finishes with the queue that it has"
    return f"its monitor is of an earlier release; {remedy}"


def _require_current_monitor(view: SessionView) -> SessionView:
    if view.has_outdated_monitor:
        raise RestarterError(f"only --clear can change the queue of {view.id}: {_describe_outdated_monitor(view)}")
    if view.conversation_id is None:
        raise RestarterError(f"nothing is queued for {view.id}")
    return view


def _remove_messages(view: SessionView, numbers: tuple[int, ...]) -> None:
    """Remove the messages with these `numbers` in the current listing, or with none the whole queue."""
    conversation_id = view.conversation_id or ""
    if not numbers:
        migrations.remove_legacy_queue(conversation_id)
        messages.clear_queue(conversation_id)
    elif max(numbers) <= len(queue := messages.load_queue(_require_current_monitor(view).conversation_id or "")):
        messages.remove_messages(conversation_id, [queue[number - 1].id for number in numbers])
    else:
        raise RestarterError(f"there is no message {max(numbers)}, so none was removed\n{_format_queue(view)}")
    click.echo(_publish_change(view))


def _publish_change(view: SessionView) -> str:
    """Have the monitors read the queue again, and return it. That of `view` may have just left the conversation."""
    discovery.notify_monitors(view.conversation_id)
    control.send_command(view.id, control.ControlCommand.OBSERVE)
    return _format_queue(view)


def _list_queues(selector: str | None) -> None:
    views = [find_session(selector, list_queue_views(selector))] if selector else list_queue_views(None)
    tasks = [] if selector else [view for view in load_sessions() if view.is_task and not view.queued_count]
    views = [view for view in (*views, *tasks) if view.queued_count or view.is_task]
    project_views = selection.select_project_sessions(views)
    listing = "\n".join(map(_format_queue, sorted(views, key=lambda view: view not in project_views)))
    if not listing and discovery.list_sessions().problems:
        raise RestarterError("no queued message could be read", EXIT_FAILURE)
    click.echo(listing or "Nothing is queued.")


def _format_queue(view: SessionView) -> str:
    label = ", ".join(filter(None, (view.name, paths.abbreviate_path(view.cwd) if view.cwd else "not open")))
    queue = discovery.load_queue(view.conversation_id) if view.conversation_id else ()
    lines = [
        f"Queued for {view.id} ({label}):" if queue or view.is_task else f"Nothing is queued for {view.id} ({label})."
    ]
    lines += [f"  {task}"] if (task := format_task(view)) else []
    lines += [f"  {number}. {format_queued_message(message)}" for number, message in enumerate(queue, 1)]
    if (view.conversation_id, messages.PAUSE_HOLD) in messages.load_holds():
        lines.append(f"The queue is paused until `claude-restarter now {view.id}`.")
    return "\n".join(map(escape_unprintable, lines))
