"""`run` and `exec`."""

import os
import stat
from pathlib import Path
from typing import Any

import click

from claude_restarter import launch, paths
from claude_restarter.cli.parsing import ClaudeFlagsCommand, DueTime, at_option, format_future_time
from claude_restarter.errors import EXIT_USAGE, RestarterError
from claude_restarter.system.commands import exit_with_code
lazy from claude_restarter.backends.headless.streams import StatusPrinter
lazy from claude_restarter.cli.validation import resolve_due_time
lazy from claude_restarter.launch.run import start_run
lazy from claude_restarter.store.config_file import ConfigFile, find_value_problem
lazy from claude_restarter.store.records import HeadlessTarget

_CONFIG_KEYS = {
    "max_retries": "maxRetries",
    "margin": "marginSeconds",
    "fallback_wait": "fallbackWaitHours",
    "message": "retryMessage",
}


def _validate_setting(ctx: click.Context, option: click.Parameter, value: Any) -> Any:
    if value is not None and (problem := find_value_problem(_CONFIG_KEYS[option.name or ""], value)):
        raise click.BadParameter(f"it {problem}")
    return value


@click.command("run", cls=ClaudeFlagsCommand)
@click.argument("task", required=False)
@at_option
@click.option("--progress-file", type=click.Path(), help="A file in which Claude records its progress. It must exist.")
@click.option(
    "--max-retries", type=int, metavar="N", callback=_validate_setting, help="Give up after this many limits."
)
@click.option(
    "--margin", type=float, metavar="SECONDS", callback=_validate_setting, help="Wait this long past the reset."
)
@click.option(
    "--fallback-wait",
    type=float,
    metavar="HOURS",
    callback=_validate_setting,
    help="Longest wait for an unknown reset.",
)
@click.option("--message", callback=_validate_setting, help="The message to send after a limit.")
@click.option("--config", type=click.Path(exists=True, dir_okay=False), help="Use this config file.")
@click.option("--no-countdown", is_flag=True, help="Print timestamped lines on a terminal too.")
@click.option("--verbose", is_flag=True, help="Print the log from the start, not only from the first stop.")
@click.pass_obj
def run_task(
    flags: list[str],
    /,
    task: str | None,
    at: DueTime | None,
    progress_file: str | None,
    config: str | None,
    no_countdown: bool,
    verbose: bool,
    **settings: Any,
) -> None:
    """Run one task to its end, through any limits. For scripts and cron.

    Exits 0 when finished, 3 when unfinished, 75 when it gave up on a limit, and 1 when Claude Code failed.

    \b
    Examples:
      claude-restarter run "fix the failing tests" -- --allowedTools Bash Edit
      claude-restarter run --progress-file PROGRESS.md -- --permission-mode acceptEdits
    """
    task = None if task == "-" else task
    if not (task or progress_file) and stat.S_ISCHR(os.fstat(0).st_mode):  # A terminal, or /dev/null.
        raise click.UsageError("give a TASK, a --progress-file, or a prompt on standard input")
    if config and (config_file := ConfigFile(Path(config))).is_malformed:
        raise RestarterError(config_file.problems[0], EXIT_USAGE)
    overrides = {_CONFIG_KEYS[name]: value for name, value in settings.items() if value is not None}
    target = HeadlessTarget(
        config and os.path.abspath(config), overrides, progress_file and os.path.abspath(progress_file)
    )
    printer = StatusPrinter(not no_countdown, verbose)
    if starts_at := at and resolve_due_time(at, paths.get_config_dir_variable(), None):
        printer.print_line(f"starts {format_future_time(starts_at)}")
    exit_with_code(start_run(task, flags, target, printer, starts_at))


@click.command("exec", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def exec_command(argv: tuple[str, ...]) -> None:
    """Watch any command that ends up running Claude Code.

    \b
    Example:
      claude-restarter exec -- nice claude --model opus
    """
    launch.run_any_command(str(paths.get_state_directory()), list(argv))
