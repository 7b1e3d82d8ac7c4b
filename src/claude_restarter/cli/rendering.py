"""What `status`, `report` and `dashboard` draw with rich. All text is a `Text`, so none of it is read as markup.

Only the terminal's own colours are used, and none for the text that explains, so that it suits any background.
"""

import time
from collections.abc import Iterable, Sequence
from itertools import groupby

from rich.columns import Columns
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from claude_restarter.cli.summaries import LogLine, SessionSummary, format_queued_message
from claude_restarter.formatting import escape_unprintable, format_duration, format_short_time
from claude_restarter.monitor.views import SessionView
from claude_restarter.policy.reasons import PENDING_STATES, SessionState
from claude_restarter.policy.state import QueuedMessage
from claude_restarter.policy.timeline import WORK_ACTIVITIES, Activity, Period
from claude_restarter.system.console import get_local_zone

MIN_TABLE_WIDTH = 90  # A narrower terminal gets a block of lines for each session.
MIN_LABEL_COLUMN_WIDTH = 70
MAX_BAR_WIDTH = 60
MAX_NAME_WIDTH = 28
MAX_ANSWER_LINE_COUNT = 6
MAX_ANSWER_LENGTH = 500
MAX_PERIOD_COUNT = 8
MIN_SHOWN_SECONDS = 5
_PERIOD_LABELS = {Activity.WAITING: "waited", Activity.BLOCKED: "blocked"} | dict.fromkeys(WORK_ACTIVITIES, "worked")
_PERIOD_GLYPHS = {"worked": ("█", "green"), "waited": ("░", "cyan"), "blocked": ("!", "red")}


def create_console() -> Console:
    """Return the console for standard output."""
    return Console(markup=False, highlight=False, emoji=False)


def render_text(text: str, style: str = "") -> Text:
    """Return the single line `text`, with its control characters escaped."""
    return Text(escape_unprintable(text), style, overflow="fold")


def render_state(view: SessionView) -> Text:
    """Return the state of `view` in its colour."""
    is_active = view.state is SessionState.WORKING or view.has_finished
    color = "red" if view.needs_user else "cyan" if view.state in PENDING_STATES else "green" if is_active else ""
    return Text(view.state.value, f"bold {color}")


def render_name(view: SessionView, max_width: int = MAX_NAME_WIDTH) -> Text:
    """Return the label, cut to `max_width` columns, and the ID of `view`."""
    label = render_text(view.label, "bold")
    label.truncate(max(max_width, 1), overflow="ellipsis")
    return Text(view.id, "bold") if view.label == view.id else Text.assemble(label, " ", (view.id, "dim"))


def render_heading(view: SessionView) -> Text:
    """Return the state and the name of `view`."""
    return Text.assemble(render_state(view), "  ", render_name(view), overflow="fold")


def render_sessions(summaries: Sequence[SessionSummary], width: int) -> RenderableType:
    """Return `summaries` for a terminal of `width` columns, each with its state and its next step first."""
    if width < MIN_TABLE_WIDTH:
        blocks = [Group(render_heading(each.view), _indent(_render_steps(each))) for each in summaries]
        return Group(*(Padding(block, (bool(index), 0, 0, 0), expand=False) for index, block in enumerate(blocks)))
    columns = Column("STATE", no_wrap=True), Column("SESSION", no_wrap=True), Column("NEXT")
    table = Table(*columns, box=None, pad_edge=False, header_style="dim")
    for each in summaries:
        table.add_row(render_state(each.view), render_name(each.view), _render_steps(each))
    return table


def render_log(lines: Sequence[LogLine], has_labels: bool = True) -> RenderableType:
    """Return `lines`, each with its time and, if `has_labels`, its session."""
    table = Table.grid(Column(no_wrap=True, justify="right"), Column(), padding=(0, 1))
    for line in lines:
        label = render_text(f"{line.label} " * has_labels, "bold")
        table.add_row(Text(line.time, "dim"), Text.assemble(label, render_text(line.text), overflow="fold"))
    return table


def render_fields(fields: Sequence[tuple[str, RenderableType | None]], width: int) -> RenderableType:
    """Return each label with its content, if it has any: side by side or, below `MIN_LABEL_COLUMN_WIDTH`, stacked."""
    present = [(Text(label, "dim"), content) for label, content in fields if content]
    if width < MIN_LABEL_COLUMN_WIDTH:
        return Group(*(Group(label, _indent(content)) for label, content in present))
    table = Table.grid(Column(width=8), Column(), padding=(0, 1))
    for row in present:
        table.add_row(*row)
    return table


def render_lines(lines: Iterable[str], max_count: int) -> Text | None:
    """Return the first `max_count` of `lines`, and how many more there are; None if there are none."""
    texts = list(map(render_text, lines))
    remainder = [Text(f"and {len(texts) - max_count} more", "dim")] if len(texts) > max_count else []
    return Text("\n", overflow="fold").join([*texts[:max_count], *remainder]) if texts else None


def render_queue(queue: Sequence[QueuedMessage], max_count: int) -> Text | None:
    """Return the first `max_count` messages of `queue`, numbered."""
    return render_lines((f"{number}. {format_queued_message(each)}" for number, each in enumerate(queue, 1)), max_count)


def render_answer(answer: str | None) -> Text | None:
    """Return the end of `answer`."""
    lines = [line.expandtabs(4) for line in (answer or "").split("\n") if line.strip()]
    end = "\n".join(lines[-MAX_ANSWER_LINE_COUNT:])[-MAX_ANSWER_LENGTH:]
    prefix = "…" * (end != "\n".join(lines))
    return render_lines((prefix + end).split("\n"), MAX_ANSWER_LINE_COUNT) if lines else None


def render_timeline(periods: Sequence[Period], since: float, width: int) -> RenderableType | None:
    """Return a bar of `periods` from the Unix time `since` on, for `width` columns, and the latest in words."""
    if not periods:
        return None
    now, zone, start, end = time.time(), get_local_zone(), max(since, periods[0].start), periods[-1].end
    width = max(1, min(MAX_BAR_WIDTH, width - (4 if width < MIN_LABEL_COLUMN_WIDTH else 12)))
    step, bar = max(end - start, 1) / width, Text(no_wrap=True, overflow="crop")
    periods = [each for each in periods if each.end - each.start >= MIN_SHOWN_SECONDS] or periods
    for left in (start + index * step for index in range(width)):
        labels = {_PERIOD_LABELS[each.activity] for each in periods if each.start < left + step and each.end >= left}
        bar.append(*next((glyph for label, glyph in _PERIOD_GLYPHS.items() if label in labels), ("·", "dim")))
    parts = []
    for label, group in groupby(periods, lambda each: _PERIOD_LABELS[each.activity]):
        members = list(group)
        duration = format_duration(sum(each.end - each.start for each in members))
        parts.append(f"{format_short_time(members[0].start, now, zone)} {label} {duration}")
    parts = ["…", *parts[-MAX_PERIOD_COUNT:]] if len(parts) > MAX_PERIOD_COUNT else parts
    return Group(bar, Columns(map(Text, parts), padding=(0, 3)))


def _render_steps(summary: SessionSummary) -> Text:
    lines = render_text(summary.next_step), render_text(" · ".join([summary.directory, *summary.events]), "dim")
    return Text("\n", overflow="fold").join(line for line in lines if line)


def _indent(content: RenderableType) -> RenderableType:
    return Padding(content, (0, 0, 0, 2), expand=False)
