"""`report`."""

import json
import os
import sys
import time
from collections import Counter

import click
from rich.console import Group, RenderableType
from rich.padding import Padding

from claude_restarter import paths
from claude_restarter.cli import rendering, selection, summaries
from claude_restarter.cli.parsing import TextCommand, parse_duration
from claude_restarter.cli.summaries import QUESTION_TEXT, SessionSummary
from claude_restarter.formatting import DAY_SECONDS, format_duration, format_iso_time, format_short_time
from claude_restarter.monitor.report import SessionReport, add_exited_sessions, build_reports, is_reportable
from claude_restarter.policy.reasons import PENDING_STATES, SessionState
from claude_restarter.store import archive, sessions
from claude_restarter.system.console import get_local_zone

MAX_LISTED_COUNT = 10  # Of files, commits and queued messages, unless one session is shown.
PIPED_WIDTH = 200
_ACTIVE_STATES = (*PENDING_STATES, SessionState.WORKING)


def _parse_since(ctx: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if not (seconds := parse_duration(text)):
        raise click.BadParameter(f"it must be a duration such as 12h, 90m or 3d, got {text[:100]!r}")
    return max(time.time() - seconds, 1)


@click.command("report", cls=TextCommand, short_help="Show what happened while you were away.")
@selection.session_argument
@click.option("--since", metavar="DURATION", callback=_parse_since, help="12h or 3d. By default 24h, or 7d with an ID.")
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON.")
def show_report(selector: str | None, since: float | None, as_json: bool) -> None:
    """Show how each session ended that waited or had queued work: its last answer, its files and its commits.

    \b
    Examples:
      claude-restarter report
      claude-restarter report billing --since 3d
    """
    since = since or time.time() - (archive.RETENTION_SECONDS if selector else DAY_SECONDS)
    result = selection.load_session_list(selector, sessions.build_recent_query(since))
    if selector:
        views = add_exited_sessions(result, time.time() - archive.RETENTION_SECONDS)
        views = [selection.find_session(selector, views, lambda view: is_reportable(view, since))]
    else:
        views = [view for view in add_exited_sessions(result, since) if is_reportable(view, since)]
    reports = build_reports(views, since)
    if as_json:
        content = {"since": format_iso_time(since, get_local_zone()), "summary": format_headline(reports, since)}
        click.echo(json.dumps(content | {"sessions": list(map(_build_json_object, reports))}, indent=2))
        return
    console = rendering.create_console()
    console.width = console.width if sys.stdout.isatty() else PIPED_WIDTH
    with console.capture() as capture:
        console.print(render_report(reports, since, console.width, sys.maxsize if selector else MAX_LISTED_COUNT))
    click.echo("\n".join(line.rstrip(" ") for line in capture.get().splitlines()))  # rich pads each line.


def format_headline(reports: list[SessionReport], since: float) -> str:
    """Return the line for the whole period."""
    start = format_short_time(since, time.time(), get_local_zone())
    if not reports:
        return f"Since {start}, no session has waited or had queued work."
    views = [report.view for report in reports]
    question_count = sum(report.has_question for report in reports)
    blocked_count = sum(each.needs_user for each in views) + question_count
    other_counts = {
        "in progress": sum(each.state in _ACTIVE_STATES and not each.needs_user for each in views),
        "cancelled": sum(each.state is SessionState.CANCELLED for each in views),
    }
    parts = [
        f"{sum(each.has_finished for each in views)} finished",
        f"{blocked_count} {'needs' if blocked_count == 1 else 'need'} you"
        + f" ({question_count} with a question)" * bool(question_count),
        *(f"{count} {label}" for label, count in other_counts.items() if count),
        f"{format_duration(sum(report.resumed_seconds for report in reports))} of work after a resume",
    ]
    return f"Since {start}: {', '.join(parts)}."


def render_report(reports: list[SessionReport], since: float, width: int, max_count: int) -> RenderableType:
    """Return `reports` for `width` columns, with at most `max_count` entries in each list."""
    blocks: list[RenderableType] = [rendering.render_text(format_headline(reports, since), "bold")]
    for report, summary in zip(reports, summaries.summarize_sessions([each.view for each in reports]), strict=True):
        heading = rendering.render_heading(report.view) + rendering.render_text(f"  {summary.directory}", "dim")
        fields = rendering.render_fields(_list_fields(report, summary, since, width, max_count), width)
        blocks += [Padding(heading, (1, 0, 0, 0), expand=False), Padding(fields, (0, 0, 0, 2), expand=False)]
    return Group(*blocks)


def _list_fields(
    report: SessionReport, summary: SessionSummary, since: float, width: int, max_count: int
) -> list[tuple[str, RenderableType | None]]:
    work, directory, share = report.work, f"{report.view.cwd}{os.sep}", report.share_percent
    changed_paths = [paths.abbreviate_path(path.removeprefix(directory)) for path in work.changed_files]
    denials = ", ".join(
        f"{name} ({count}×)" if count > 1 else name for name, count in Counter(work.denied_tools).items()
    )
    steps = summary.next_step.split(" · ") if summary.next_step else []
    outcome = summary.events[-1:] * (report.view.has_finished and not report.view.is_over)
    outcome += [QUESTION_TEXT] * (report.has_question and QUESTION_TEXT not in steps) + steps
    commands = [each for each in outcome if each.startswith(("claude-restarter ", "cd "))]  # On a line, to be copied.
    outcome = [" · ".join(each for each in outcome if each not in commands), *commands]
    return [
        ("Status", rendering.render_lines(outcome, len(outcome))),
        ("Queued", rendering.render_queue(report.queue, max_count)),
        ("Answer", rendering.render_answer(work.last_answer)),
        ("Files", rendering.render_lines(changed_paths, max_count)),
        ("Commits", rendering.render_lines((f"{each.hash[:7]} {each.subject}" for each in work.commits), max_count)),
        ("Denied", rendering.render_text(denials)),
        ("Time", rendering.render_timeline(report.periods, since, width)),
        ("Quota", None if share is None else rendering.render_text(f"{share:.0f}% of the use in this period")),
        ("Missing", rendering.render_lines(work.notes, len(work.notes))),
    ]


def _build_json_object(report: SessionReport) -> dict[str, object]:
    work, zone = report.work, get_local_zone()
    return summaries.build_status_object(report.view) | {
        "last_answer": work.last_answer,
        "changed_files": work.changed_files,
        "commits": [
            {"hash": each.hash, "subject": each.subject, "time": format_iso_time(each.at, zone)}
            for each in work.commits
        ],
        "denied_tools": work.denied_tools,
        "waited_seconds": round(report.waited_seconds),
        "resumed_seconds": round(report.resumed_seconds),
        "share_percent": report.share_percent and round(report.share_percent, 1),
        "timeline": [
            {"activity": each.activity.value}
            | {"start": format_iso_time(each.start, zone), "end": format_iso_time(each.end, zone)}
            for each in report.periods
        ],
        "conversation_id": report.view.conversation_id,
        "notes": work.notes,
    }
