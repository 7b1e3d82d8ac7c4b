"""`start`: store a task, and give it a monitor."""

import os
import time
import uuid
from copy import replace

import click

from claude_restarter import OPT_OUT_VALUE, OPT_OUT_VARIABLE, paths
from claude_restarter.claude import permissions
from claude_restarter.claude.arguments import (
    CONVERSATION_OPTIONS,
    KNOWN_OPTIONS,
    SINGLE_VALUE_OPTIONS,
    VARIADIC_OPTIONS,
    Arguments,
    Option,
    remove_child_variables,
    replace_options,
)
from claude_restarter.cli import selection, validation
from claude_restarter.cli.parsing import (
    ClaudeFlagsCommand,
    DueTime,
    at_option,
    check_option,
    get_single_value,
    read_message_argument,
)
from claude_restarter.cli.summaries import format_preconditions
from claude_restarter.cli.validation import InvalidInputError
from claude_restarter.formatting import escape_unprintable
from claude_restarter.install import programs
from claude_restarter.monitor import control, resumability
from claude_restarter.policy.state import TASK_MESSAGE_ID, Dependency, QueuedMessage, get_first_task_status
from claude_restarter.store import messages, sessions
from claude_restarter.store.records import RestartOptions, SessionRecord, Task
from claude_restarter.system import processes
from claude_restarter.system.commands import Environment

_UNSUPPORTED_OPTIONS = (*CONVERSATION_OPTIONS, "--print", "--no-session-persistence", "--prefill", "--prefill-b64")


@click.command("start", cls=ClaudeFlagsCommand, short_help="Start a new session here, now or later.")
@click.argument("text", metavar="TASK")
@click.option("-n", "--name", multiple=True, callback=get_single_value, help="The session's name.")
@click.option(
    "--after", "selector", metavar="ID", multiple=True, callback=get_single_value,
    shell_complete=selection.complete_session, help="Not before this session has finished its work and its queue.",
)  # fmt: skip
@at_option
@check_option
@click.pass_obj
def schedule_task(
    flags: list[str], /, text: str, name: str | None, selector: str | None, at: DueTime | None, check: str | None
) -> None:
    """Start an interactive session in this directory, detached, with TASK as its first prompt. Returns at once.

    Until it starts, it shows in `status`, and obeys `now`, `cancel` and `then`. - reads TASK from standard input.

    \b
    Examples:
      claude-restarter start --after billing -n site 'update the docs'
      claude-restarter start --at reset --if 'git diff --quiet' 'upgrade the SDK' -- --model sonnet
    """
    text = validation.validate_message(read_message_argument(text))
    if check is not None:
        validation.validate_check(check)
    program = programs.find_claude()
    environment = remove_child_variables(programs.build_claude_environment(program))
    record = _build_record(_parse_flags(flags, name), program, environment)
    if problem := resumability.find_launch_problem(record):
        raise InvalidInputError(problem)
    validation.validate_commands([text], record)
    due_at = validation.resolve_due_time(at, record.config_dir, None)
    after = None if selector is None else _find_dependency(selector, record.name)
    message = QueuedMessage(TASK_MESSAGE_ID, "", time.time(), due_at, check=check, after=after)
    record = replace(record, task=Task(message), status=get_first_task_status(message, time.time()))
    record = _store_task(record, text, environment)
    click.echo(escape_unprintable(_describe_task(record, message)))


def _parse_flags(flags: list[str], name: str | None) -> list[Option]:
    arguments = Arguments(flags)
    if arguments.operands or not arguments.is_conversation() or arguments.has_option(*_UNSUPPORTED_OPTIONS):
        raise InvalidInputError(
            "after -- come only Claude Code's flags for a new interactive session; the task goes before it, in quotes"
        )
    for option in arguments.options:
        if option.name not in KNOWN_OPTIONS:
            raise InvalidInputError(f"unknown flag {option.name}, which could not be restored after a reboot")
        if option.name in SINGLE_VALUE_OPTIONS | VARIADIC_OPTIONS and not option.values:
            raise InvalidInputError(f"{option.name} needs a value")
    if (mode := permissions.get_mode(arguments.options)) and mode not in permissions.MODE_RANKS:
        raise InvalidInputError(f"--permission-mode must be one of {', '.join(permissions.MODE_RANKS)}, got {mode!r}")
    if name is not None and not name.strip():
        raise InvalidInputError("--name is empty")
    return replace_options(arguments.options, [Option("--name", [name], attached=True)] if name else [])


def _build_record(options: list[Option], program: str, environment: Environment) -> SessionRecord:
    """Return the record, still without its ID and its task. Only flags that it can hold are accepted."""
    if environment.get(OPT_OUT_VARIABLE) == OPT_OUT_VALUE:
        raise InvalidInputError(f"{OPT_OUT_VARIABLE}={OPT_OUT_VALUE} is set, so the session would not get its task")
    flags, dropped_flags = permissions.redact_options(options, os.getcwd())
    if dropped_flags:
        raise InvalidInputError(
            f"{dropped_flags[0]} could not be restored after a reboot, as its value may be private;"
            " put that in a file, and use --settings, --mcp-config or --append-system-prompt-file"
        )
    return SessionRecord(
        id="",
        cwd=os.getcwd(),
        pid=None,
        started_at=time.time(),
        target=None,
        host_id=processes.get_host_id(),
        restart=RestartOptions(program, tuple(flags), variables=permissions.redact_environment(environment)),
        config_dir=paths.get_config_dir_variable(),
        conversation_id=str(uuid.uuid4()),
        name=Arguments(flags).get_value("--name"),
    )


def _find_dependency(selector: str, own_name: str | None) -> Dependency:
    """A task can name only a session that exists already, so the one possible cycle is through its own name."""
    if selector == own_name:
        raise InvalidInputError(f"--after {selector} is the task's own name, which would be a cycle; use an ID")
    views = selection.load_sessions(selector)
    view = selection.find_session(selector, views + selection.list_unmonitored_views(views))
    if (record := selection.ensure_record(view)) is None:
        raise InvalidInputError(f"{view.id} is not watched; see `claude-restarter status`")
    control.send_command(record.id, control.ControlCommand.OBSERVE)  # It may have just begun a turn.
    return Dependency(record.id, record.conversation_id, view.name or record.id)


def _store_task(record: SessionRecord, text: str, environment: Environment) -> SessionRecord:
    """Only the monitor gets `environment`. It waits for the record, which names its pid, or exits."""
    session_id = control.find_unused_id()
    record = replace(record, id=session_id, pid=control.start_task_monitor(session_id, environment))
    sessions.save_task(record, messages.create_messages([text]))
    return record


def _describe_task(record: SessionRecord, message: QueuedMessage) -> str:
    label = ", ".join(filter(None, (record.name, paths.abbreviate_path(record.cwd))))
    when = format_preconditions(message) or "now, unless a limit or the reserve delays it"
    is_disabled = paths.is_disabled()
    hint = "Nothing starts before `claude-restarter enable`." if is_disabled else "`claude-restarter status` shows it."
    return f"Task {record.id} ({label}) starts {when}. {hint}"
