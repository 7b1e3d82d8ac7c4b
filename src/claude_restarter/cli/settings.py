"""`disable`, `enable` and `message`."""

import os
import re

import click

from claude_restarter import paths
from claude_restarter.claude.messages import find_prompt_problem, sanitize_message
from claude_restarter.cli.parsing import TextCommand, read_message_argument
from claude_restarter.cli.progress import collect_with_progress
from claude_restarter.cli.selection import is_in_directory, load_sessions, print_warning
from claude_restarter.errors import EXIT_USAGE, RestarterError
from claude_restarter.formatting import escape_unprintable
from claude_restarter.monitor import discovery
from claude_restarter.monitor.control import ControlCommand, broadcast_command
from claude_restarter.store.config_file import ConfigFile
from claude_restarter.system import files
lazy from claude_restarter.launch.monitor import fork_monitor
lazy from claude_restarter.monitor import adoption, supervisor


@click.command("disable")
def disable_service() -> None:
    """Turn it off in every terminal, at once."""
    marker = paths.get_disabled_marker()
    try:
        paths.create_marker(marker)
    except OSError as error:
        broadcast_command(ControlCommand.DISABLE)
        problem = f"could not write {marker}: {error.strerror}"
        raise RestarterError(f"running sessions are disabled, but new ones will be watched: {problem}") from error
    broadcast_command(ControlCommand.RELOAD)
    click.echo("Disabled: `claude` runs plain, and nothing is typed. `claude-restarter enable` turns it back on.")


@click.command("enable")
def enable_service() -> None:
    """Turn it back on, and watch the sessions that are running."""
    paths.get_disabled_marker().unlink(missing_ok=True)
    broadcast_command(ControlCommand.ENABLE)
    click.echo("Enabled.")
    if paths.is_uninstalled():
        click.echo("But it was uninstalled, so `claude` is not watched until you run `claude-restarter install`.")
    monitor_running_sessions()


@click.command("message", cls=TextCommand, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", metavar="[TEXT]", nargs=-1)
@click.option("--reset", is_flag=True, help="Go back to the default message.")
def set_message(arguments: tuple[str, ...], reset: bool) -> None:
    """Show or set the message that resumes after a limit.

    \b
    Examples:
      claude-restarter message "Go on, and be brief."
      claude-restarter message --reset
    """
    if arguments and reset:
        raise click.UsageError("give a text or --reset, not both")
    arguments = (read_message_argument(arguments[0]),) if len(arguments) == 1 else arguments
    config_file = ConfigFile()
    if arguments:
        _validate_message(arguments)
    if arguments or reset:
        files.set_json_key(config_file.path, "retryMessage", " ".join(arguments) or None)
        config_file.reload_if_changed()
        broadcast_command(ControlCommand.RELOAD)
        click.echo(f"Saved in {escape_unprintable(paths.abbreviate_path(config_file.path))}:", err=True)
    for problem in config_file.problems:
        print_warning(problem)
    click.echo(sanitize_message(config_file.config.retry_message))


def monitor_running_sessions() -> None:
    """Give each running Claude Code that can be reached a monitor, and print what was started."""
    load_sessions()  # This reports a damaged store.
    for view in supervisor.run_maintenance():
        click.echo(f"Started a new monitor for {view.id}.")
    config_dir = paths.get_config_dir_variable()
    candidates = discovery.list_adoptable_processes(config_dir)
    records = (adoption.adopt_eligible_process(config_dir, process, fork_monitor) for process in candidates)
    for record in filter(None, collect_with_progress(records, len(candidates), "Starting monitors")):
        click.echo(
            f"Now watching the Claude Code in {escape_unprintable(paths.abbreviate_path(record.cwd))}, as {record.id}."
        )


def _validate_message(arguments: tuple[str, ...]) -> None:
    if len(arguments) == 1 and arguments[0].startswith("--") and " " not in arguments[0]:
        raise click.NoSuchOption(arguments[0], possibilities=["--reset"])
    if problem := find_prompt_problem(" ".join(arguments)):
        raise RestarterError(f"the message {problem}", EXIT_USAGE)
    if arguments[0].strip() and (selector := _find_session_selector(arguments)):
        explanation = "there is one message, for all sessions; to set that, give only its text, in quotes"
        raise RestarterError(f"could not set a message for {selector} alone: {explanation}", EXIT_USAGE)


def _find_session_selector(arguments: tuple[str, ...]) -> str | None:
    """Return the first argument if it names a session, or stands alone and resembles an ID. "face" has no digit."""
    views, argument = load_sessions(), arguments[0]
    is_directory = any(
        argument == os.path.basename(view.cwd or "") or is_in_directory(view, argument) for view in views
    )
    if (is_directory and len(arguments) > 1) or argument in [view.name for view in views]:
        return argument
    token, session_ids = argument.split()[0], [view.id for view in views]
    resembles_id = re.fullmatch("[0-9a-f]{4}", token) or any(each.startswith(token) for each in session_ids)
    return (
        token if token in session_ids or (resembles_id and token == argument and any(map(str.isdigit, token))) else None
    )
