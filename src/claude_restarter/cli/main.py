"""The `claude-restarter` command."""

import gc
import sys
from importlib import import_module
from typing import override

import click

from claude_restarter.errors import EXIT_FAILURE, RestarterError
from claude_restarter.formatting import escape_lines
from claude_restarter.system import console

# Each command's module and function, by the heading in `--help`. A module is imported only when its command is used.
COMMAND_GROUPS = {
    "Get through a limit": {
        "status": ("status", "show_status"),
        "now": ("requests", "request_now"),
        "cancel": ("requests", "request_cancel"),
        "attach": ("resume", "attach_session"),
        "resume": ("resume", "resume_session"),
        "message": ("settings", "set_message"),
    },
    "See the quota": {
        "usage": ("usage", "show_usage"),
        "order": ("order", "set_order"),
        "reserve": ("usage", "set_reserve"),
    },
    "Plan a night": {
        "then": ("then", "manage_queue"),
        "slash-then": ("then", "run_slash_command"),
        "start": ("start", "schedule_task"),
        "run": ("run", "run_task"),
    },
    "Read the morning": {
        "report": ("report", "show_report"),
        "dashboard": ("dashboard", "show_dashboard"),
    },
    "Set up": {
        "install": ("install", "install_all"),
        "uninstall": ("install", "uninstall_all"),
        "disable": ("settings", "disable_service"),
        "enable": ("settings", "enable_service"),
        "ide": ("install", "ide_group"),
        "exec": ("run", "exec_command"),
        "doctor": ("doctor", "run_doctor"),
        "explain": ("explain", "explain_screen"),
        "demo": ("install", "run_demo"),
    },
}
COMMANDS = {name: location for group in COMMAND_GROUPS.values() for name, location in group.items()}


class LazyGroup(click.Group):
    """The group of `COMMANDS`."""

    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    @override
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module_name, function_name = COMMANDS[cmd_name]
        command: click.Command = getattr(import_module(f"claude_restarter.cli.{module_name}"), function_name)
        return command

    @override
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand as error:  # click suggests only the commands that were added to the group.
            raise click.NoSuchCommand(args[0], possibilities=COMMANDS, ctx=ctx) from error

    @override
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        name_width = max(map(len, COMMANDS))
        for heading, names in COMMAND_GROUPS.items():
            commands = [each for name in names if (each := self.get_command(ctx, name)) and not each.hidden]
            with formatter.section(heading):
                formatter.write_dl([(f"{each.name:{name_width}}", each.get_short_help_str(100)) for each in commands])


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(None, "-v", "--version", package_name="claude-restarter", message="%(version)s")
def root_group() -> None:
    """Resumes Claude Code when its usage limit resets.

    \b
    Examples:
      claude-restarter demo              see it work, with no account
      claude-restarter install           then open a new terminal and type `claude` as always
      claude-restarter status            what is waiting, and until when
      claude-restarter then "open a PR"  send that once the current work has finished
      claude-restarter report            what happened overnight
      claude-restarter run "fix the tests" -- --allowedTools Bash
    """


def run_command_line() -> None:
    """Run the command line, and print each expected error without a traceback."""
    console.configure_standard_streams()
    try:
        # On Windows, click would expand each %NAME%, $NAME and * in a task.
        root_group(sys.argv[1:], prog_name="claude-restarter", windows_expand_args=False)
        return
    except BrokenPipeError:
        console.discard_standard_output()
        sys.exit(EXIT_FAILURE)
    except OSError as error:
        failure = RestarterError(f"could not use {error.filename or 'a file'}: {error.strerror or error}")
    except ImportError as error:
        failure = RestarterError(f"could not load {error.name}; install claude-restarter again")
    except RestarterError as error:
        failure = error
    finally:
        gc.freeze()  # Or Python would traverse every object once more at exit.
    print(f"claude-restarter: {escape_lines(str(failure))}", file=sys.stderr)
    sys.exit(failure.exit_code)
