"""`install`, `uninstall`, `ide` and `demo`."""

import difflib
import os
import shutil
import subprocess
import sys
import textwrap
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import click

from claude_restarter import paths
from claude_restarter.cli.selection import is_detached, load_sessions, print_warning
from claude_restarter.cli.settings import disable_service, enable_service, monitor_running_sessions
from claude_restarter.errors import RestarterError
from claude_restarter.formatting import convert_to_utf8, escape_unprintable
from claude_restarter.install import ide, plugin, programs, rc_file, shells
from claude_restarter.monitor import supervisor
from claude_restarter.monitor.control import ControlCommand, broadcast_command
from claude_restarter.system import files
from claude_restarter.system.commands import SUPPORTS_TMUX
lazy from claude_restarter.cli.status import show_status
lazy from claude_restarter.demo import scenario

_dry_run_option = click.option("--dry-run", is_flag=True, help="Show the change, and make none.")


@click.command("install", short_help="Set up the `claude` function and the plugin.")
@click.option("--shell", type=click.Choice(shells.SUPPORTED_SHELLS), help="Default: the one in $SHELL.")
@_dry_run_option
@click.option("--print", "only_print", is_flag=True, help="Print the function, for dotfiles that you manage yourself.")
@click.option("--no-plugin", is_flag=True, help="Leave out the plugin, which resumes panels, --bg and scripts.")
def install_all(shell: str | None, dry_run: bool, only_print: bool, no_plugin: bool) -> None:
    """Add the `claude` function to your shell's rc file, and a plugin to Claude Code."""
    shell = shell or shells.detect_shell()
    if not dry_run:
        remove_uninstalled_marker()
    if only_print:
        click.echo(rc_file.wrap_in_markers(shells.render_function(shell, portable=True)), nl=False)
        return
    # This comes first, so that no block sources a missing file.
    has_function_changed = _edit_file(
        paths.get_function_file(shell), lambda _: shells.render_function_file(shell), dry_run
    )
    rc_paths = shells.list_rc_files(shell)
    for path in rc_paths:
        _insert_block(path, shell, has_function_changed, dry_run)
    if warning := shells.get_skipped_profile_warning(shell, rc_paths):
        click.echo(warning, err=True)
    _set_plugin(not no_plugin, dry_run)
    if dry_run:
        return
    with suppress(OSError):
        programs.save_claude_path()
    for view in supervisor.replace_outdated_monitors():
        click.echo(f"Replaced the monitor of {view.id} with one of this release.")
    monitor_running_sessions()
    if paths.is_disabled():
        click.echo("It is disabled for now; `claude-restarter enable` turns it on.")
    click.echo(f"Open a new terminal, or run: {escape_unprintable(shells.format_source_command(shell, rc_paths[0]))}")
    if SUPPORTS_TMUX and not _ensure_tmux():
        click.echo("Until tmux is there, a closed terminal ends its session, and only the plugin resumes it.", err=True)


@click.command("uninstall", short_help="Remove everything that was set up, and stop watching.")
@click.option("--shell", type=click.Choice(shells.SUPPORTED_SHELLS), help="Default: all of them.")
@_dry_run_option
def uninstall_all(shell: str | None, dry_run: bool) -> None:
    """Remove the `claude` function and the plugin, undo `ide install`, and stop watching."""
    selected_shells = [shell] if shell else shells.SUPPORTED_SHELLS
    _remove_blocks([path for each in selected_shells for path in shells.list_candidate_rc_files(each)], dry_run)
    other_shells = [each for each in shells.SUPPORTED_SHELLS if each not in selected_shells]
    remaining_shells = [
        each for each in other_shells if any(map(rc_file.has_block, shells.list_candidate_rc_files(each)))
    ]
    if dry_run:
        if not remaining_shells and plugin.is_installed(paths.get_config_dir_variable()):
            _set_plugin(is_enabled=False, dry_run=True)
        for config_directory in [] if remaining_shells else ide.list_changed_directories():
            click.echo(f"Would undo what `ide` changed in {_format_path(config_directory)}.")
        return
    for each in selected_shells:
        files.edit_file(paths.get_function_file(each), lambda _: None)
    if remaining_shells:
        click.echo(f"It is still installed for {' and '.join(remaining_shells)}, so sessions are still watched.")
        return
    tasks = [view for view in load_sessions() if view.is_task and not (view.is_headless or view.is_over)]
    _create_uninstalled_marker()
    _set_plugin(is_enabled=False, dry_run=False)
    click.echo("No session is watched any more. In open terminals, `claude` now starts plain Claude Code.")
    for view in tasks:
        click.echo(f"Task {view.id} will not start; `claude-restarter resume {view.id}` schedules it again.")
    for view in load_sessions():
        if view.pane and view.pane.is_private and not view.is_over and is_detached(view):
            remedy = f"before you remove the package, run `claude-restarter attach {view.id}` and exit it"
            click.echo(f"Claude Code still runs in {_format_path(view.cwd or '')}, with no terminal; {remedy}.")
    for config_directory in ide.list_changed_directories():
        is_unknown = ide.is_original_setting_unknown(config_directory)
        ide.undo_changes(config_directory)
        exception = f", except {ide.AUTO_CONTINUE_SETTING} in settings.json, whose earlier value is not known"
        click.echo(f"Undid what `ide` changed in {_format_path(config_directory)}{exception * is_unknown}.")


@click.command("demo")
def run_demo() -> None:
    """Watch a limit being waited out. Needs no account, and touches nothing of yours."""
    run_scenario = scenario.run_pane_scenario if SUPPORTS_TMUX and _ensure_tmux() else scenario.run_headless_scenario
    if not (outputs := run_scenario(click.echo)):
        raise RestarterError(
            "the demo ended before the simulated session was resumed; `claude-restarter doctor` checks the installation"
        )
    for command, output in outputs.items():
        click.echo(f"\nIn the morning: claude-restarter {command}\n{textwrap.indent(output.rstrip(), '  ')}")
    click.echo("\nThe work resumed, exactly once. For the real Claude Code: claude-restarter install")


def remove_uninstalled_marker() -> None:
    """Undo `uninstall` for monitors and open terminals, and create the directories that a full disk would refuse."""
    marker = paths.get_uninstalled_marker()
    try:
        marker.unlink(missing_ok=True)
    except OSError as error:
        if os.path.exists(marker):
            raise RestarterError(f"could not remove {marker}: {error.strerror}") from error
    for directory in (marker.parent, paths.get_sessions_directory()):
        with suppress(OSError):
            paths.make_private_directory(directory)


def _create_uninstalled_marker() -> None:
    marker = paths.get_uninstalled_marker()
    try:
        paths.create_marker(marker)
    except OSError as error:
        raise RestarterError(
            f"could not write {marker}: {error.strerror}; running sessions are still watched"
        ) from error
    broadcast_command(ControlCommand.RELOAD)


def _set_plugin(is_enabled: bool, dry_run: bool) -> None:
    config_dir = paths.get_config_dir_variable()
    directory = _format_path(paths.get_plugin_directory(config_dir))
    try:
        if dry_run:
            click.echo(
                f"Would install a plugin in {directory}."
                if is_enabled
                else f"Would remove any plugin from {directory}."
            )
        elif is_enabled and plugin.install_plugin(config_dir):
            click.echo(
                f"Installed a plugin in {directory}, for editor panels, --bg and scripts; --no-plugin leaves it out."
            )
        elif not is_enabled and plugin.remove_plugin(config_dir):
            click.echo(f"Removed the plugin from {directory}.")
    except RestarterError as error:
        print_warning(f"{error}; sessions outside tmux will not be resumed")


def _insert_block(path: Path, shell: str, has_function_changed: bool, dry_run: bool) -> None:
    name, transform = _format_path(path), partial(rc_file.insert_block, body=shells.render_rc_block(shell), path=path)
    try:
        has_changed = _edit_file(path, transform, dry_run) or has_function_changed
    except RestarterError as error:
        raise RestarterError(f"{error}\n`claude-restarter install --print` gives the block to add yourself") from error
    if not (has_changed and dry_run):
        click.echo(f"Installed the `claude` function in {name}." if has_changed else f"{name} is up to date.")
    parts = rc_file.split_at_block(files.read_file(path) or b"", path)
    if conflict := rc_file.find_conflicting_definition(parts, is_fish=shell == "fish"):
        click.echo(f"But {name} {conflict}: sessions are not watched until you change that.", err=True)


def _remove_blocks(rc_paths: list[Path], dry_run: bool) -> None:
    """Try each of `rc_paths`, and raise `RestarterError` afterwards if any failed."""
    was_installed, problems = False, []
    for path in rc_paths:
        try:
            if _edit_file(path, partial(rc_file.remove_block, path=path), dry_run):
                was_installed = True
                if not dry_run:
                    click.echo(f"Removed the block from {_format_path(path)}.")
        except RestarterError as error:
            problems.append(str(error))
    if problems:
        raise RestarterError(
            "\n".join([*problems, "Sessions are still watched; `claude-restarter disable` stops that."])
        )
    if not was_installed:
        click.echo("It was not installed in an rc file.")


def _ensure_tmux() -> bool:
    """Return whether tmux is on PATH, after offering to install it."""
    if shutil.which("tmux"):
        return True
    command = programs.build_install_command("tmux")
    click.echo(f"tmux is missing. Install it with{f': {command}' if command else ' your package manager.'}", err=True)
    if command and sys.stdin.isatty() and click.confirm("Run that now?", default=True, err=True):
        subprocess.run(command, shell=True, check=False)
    return shutil.which("tmux") is not None


def _edit_file(path: Path, transform: Callable[[bytes | None], bytes | None], dry_run: bool) -> bool:
    """Apply `transform` to `path`, or for `dry_run` print its diff. Return whether the content differs."""
    if not dry_run:
        return files.edit_file(path, transform)
    content = files.read_file(path)
    new_content, name = transform(content), os.fsencode(path)
    old_lines, new_lines = (convert_to_utf8(each or b"").splitlines() for each in (content, new_content))
    for line in difflib.diff_bytes(difflib.unified_diff, old_lines, new_lines, name, name, n=0, lineterm=b""):
        click.echo(line)
    return new_content != content


def _format_path(path: str | Path) -> str:
    return escape_unprintable(paths.abbreviate_path(path))


@click.group("ide", short_help="Set up the panels of VS Code and Cursor.")
def ide_group() -> None:
    """Set up resuming in the panels of VS Code and Cursor, with no shell function."""


@ide_group.command("install")
def install_integration() -> None:
    """Add the plugin and the /claude-restarter command, and turn on Claude Code's auto-continue."""
    ide.install_integration()
    remove_uninstalled_marker()
    _print_integration()


@ide_group.command("status")
def show_integration() -> None:
    """Show the plugin, the setting and the command."""
    _print_integration()


@ide_group.command("disable")
def disable_integration() -> None:
    """Remove the plugin and the command, and turn Claude Code's auto-continue off."""
    ide.disable_integration()
    _print_integration()


@ide_group.command("slash", hidden=True, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1)
@click.pass_context
def run_slash_command(ctx: click.Context, arguments: tuple[str, ...]) -> None:
    """Run /claude-restarter."""
    ctx.invoke({"off": disable_service, "on": enable_service}.get("".join(arguments).strip().lower(), show_status))


def _print_integration() -> None:
    value, settings_path = ide.read_auto_continue_setting(), paths.abbreviate_path(ide.get_settings_file())
    setting = "not set (on from Claude Code 2.1.234)" if value is None else "on" if value is True else "off"
    command_directory = paths.abbreviate_path(ide.get_command_file().parent)
    for line in (
        f"plugin: {_describe_plugin()}",
        f"{ide.AUTO_CONTINUE_SETTING} (terminals only): {setting}, in {settings_path}",
        f"/claude-restarter: {f'installed, in {command_directory}' if ide.has_slash_command() else 'not installed'}",
    ):
        click.echo(escape_unprintable(line))


def _describe_plugin() -> str:
    config_dir = paths.get_config_dir_variable()
    if not plugin.is_installed(config_dir):
        return "not installed, so panels are not resumed"
    markers = paths.get_disabled_marker(), paths.get_uninstalled_marker()
    service_problem = next((f"claude-restarter is {marker.name}" for marker in markers if marker.exists()), None)
    if problem := plugin.find_problem(config_dir) or service_problem:
        return f"installed, but {problem}, so panels are not resumed"
    directory = paths.abbreviate_path(paths.get_plugin_directory(config_dir))
    return f"installed, in {directory}; it resumes panels opened from now on"
