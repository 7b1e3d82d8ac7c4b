"""What the dashboard shows, and how it notices a change without loading anything."""

import time
from bisect import bisect_right
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from claude_restarter import paths
from claude_restarter.claude.usage import WindowKind
from claude_restarter.cli import rendering, selection, summaries, usage
from claude_restarter.cli.summaries import SessionSummary
from claude_restarter.errors import RestarterError
from claude_restarter.formatting import DAY_SECONDS
from claude_restarter.monitor import control, discovery, readings, work
from claude_restarter.monitor.readings import AccountUsage
from claude_restarter.monitor.report import list_session_periods
from claude_restarter.policy import forecast
from claude_restarter.policy.forecast import WindowUsage
from claude_restarter.store import logs, quota
from claude_restarter.store.config_file import ConfigFile
from claude_restarter.store.quota import OrderEntry
from claude_restarter.system.polling import get_signature

CLOCK_STEP_SECONDS = 30  # Countdowns are redrawn this often.
HISTORY_LINE_COUNT = 8
PLOT_HEIGHT = 2
MIN_HEIGHT_FOR_PLOTS = 18
_BLOCKS = " ▁▂▃▄▅▆▇█"


class Overview(Struct, frozen=True):
    """Every session, with those in the order first, and every account's usage."""

    sessions: list[SessionSummary]
    order: list[OrderEntry]
    usages: list[AccountUsage]
    problems: list[str]

    def get_rank(self, summary: SessionSummary) -> int:
        """Return the session's index in `order`, or `len(order)` if it is not in it."""
        view = summary.view
        return quota.find_rank(self.order, view.id, view.conversation_id) if view.is_orderable else len(self.order)


def get_change_signature(transcript_paths: list[Path]) -> object:
    """Return a value that changes with anything that the dashboard shows, at the cost of a few system calls."""
    claude_directory = paths.get_current_claude_directory()
    watched_paths = [
        paths.get_database_file(),
        paths.get_readings_directory(),
        paths.get_home_directory(),
        *paths.list_config_paths(),
        *(claude_directory / "sessions").glob("*.json"),
        *transcript_paths,
    ]
    return list(map(get_signature, watched_paths)), control.list_monitored_ids(), time.time() // CLOCK_STEP_SECONDS


def load_overview() -> Overview:
    """Return the current overview. Errors of the store become its `problems`."""
    result, order, usages = discovery.list_sessions(), [], []
    problems = list(result.problems)
    try:
        order, usages = quota.load_order(), readings.load_usage(time.time(), WindowKind.SEVEN_DAY.duration_seconds)
    except RestarterError as error:
        problems = problems or [str(error)]
    views = summaries.sort_sessions(result.sessions + selection.list_unmonitored_views(result.sessions))
    overview = Overview(summaries.summarize_sessions(views), order, usages, problems)
    overview.sessions.sort(key=overview.get_rank)
    return overview


def render_quota(overview: Overview, width: int, height: int) -> RenderableType:
    """Return each account's current windows, each with a plot of its use from its start to its reset."""
    now, reserves, blocks = time.time(), ConfigFile().config.reserves, list[RenderableType]()
    current = [(each, windows) for each in overview.usages if (windows := usage.list_current_windows(each, now))]
    if current and height < MIN_HEIGHT_FOR_PLOTS:
        current, blocks = [], [rendering.render_text(usage.format_short_usage(overview.usages, now))]
    for account_usage, windows in current:
        if len(current) > 1:
            blocks.append(rendering.render_text(usage.get_account_label(account_usage, overview.usages), "bold"))
        column_width = max(1, (width - 2 * (len(windows) - 1)) // len(windows))
        table = Table.grid(*(Column(width=column_width) for _ in windows), padding=(0, 2, 0, 0))
        table.add_row(*(_render_window(account_usage, each, reserves.get(each.kind), column_width) for each in windows))
        blocks.append(table)
    blocks = blocks or [rendering.render_text(usage.explain_missing_figures(overview.usages), "dim")]
    return Group(*blocks, *(rendering.render_text(f"Problem: {problem}", "red") for problem in overview.problems))


def render_rows(overview: Overview, width: int) -> list[Text]:
    """Return one line for each session, in aligned columns, for a terminal of `width` columns."""
    cells = [
        (
            Text(f"{rank + 1}." if (rank := overview.get_rank(each)) < len(overview.order) else ""),
            rendering.render_state(each.view),
            rendering.render_name(each.view, width // 5),
            rendering.render_text(each.next_step or " · ".join(each.events)),
        )
        for each in overview.sessions
    ]
    widths = [max(cell.cell_len for cell in column) for column in zip(*cells, strict=True)]
    for row in cells:
        for cell, column_width in zip(row[:-1], widths, strict=False):
            cell.pad_right(column_width - cell.cell_len + 2 * bool(column_width))
    return [Text.assemble(*row, no_wrap=True, overflow="ellipsis") for row in cells]


def render_details(summary: SessionSummary, width: int) -> RenderableType:
    """Return the session's next step, its queue, its last answer and its history."""
    view, since, queue = summary.view, time.time() - DAY_SECONDS, None
    with suppress(RestarterError):  # The store's problems are shown above.
        queue = rendering.render_queue(discovery.load_queue(view.conversation_id or ""), view.queued_count)
    log_lines = summaries.parse_log_lines(logs.read_session_lines(view.id, HISTORY_LINE_COUNT), [])
    fields = [
        ("Status", rendering.render_text(summary.next_step)),
        ("Task", rendering.render_text(summaries.format_task(view) or "")),
        ("Queued", queue),
        ("Answer", rendering.render_answer(work.load_last_answer(view.record) if view.record else None)),
        ("Time", rendering.render_timeline(list_session_periods(view, since), since, width)),
        ("History", rendering.render_log(log_lines, has_labels=False) if log_lines else None),
    ]
    heading = rendering.render_heading(view) + rendering.render_text(f"  {summary.directory}", "dim")
    return Group(heading, rendering.render_fields(fields, width))


def _render_window(
    account_usage: AccountUsage, window: WindowUsage, reserve_percent: float | None, width: int
) -> RenderableType:
    now, duration_seconds = time.time(), window.kind.duration_seconds
    samples = forecast.list_window_samples(account_usage.readings, window)
    color = "red" if window.used_percent >= 100 - (reserve_percent or 10) else "green"
    rows = [Text(no_wrap=True) for _ in range(PLOT_HEIGHT)]
    for column in range(width):
        left = window.resets_at - duration_seconds * (1 - column / width)
        index = bisect_right(samples, left + duration_seconds / width, key=lambda sample: sample[0])
        eighths = max(1, round(samples[index - 1][1] / 100 * 8 * PLOT_HEIGHT)) if index and left <= now else 0
        for level, row in enumerate(reversed(rows)):
            is_baseline = level == 0 and not eighths
            row.append(*(("·", "dim") if is_baseline else (_BLOCKS[min(8, max(0, eighths - 8 * level))], color)))
    title = Text.assemble(
        (f"{window.kind.label} ", "bold"), (usage.format_percent(window.used_percent), f"bold {color}")
    )
    details = Text(" · ".join(usage.list_window_details(window, reserve_percent, now)), "dim")
    return Group(title, *rows, details)
