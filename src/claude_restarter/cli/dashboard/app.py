"""The dashboard's widgets and keys. Each action calls the function of its command."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import ClassVar, override

import click
from rich.columns import Columns
from rich.text import Text
from textual import on
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static
from textual.widgets.option_list import Option

from claude_restarter.cli import order, rendering, requests, resume, then
from claude_restarter.cli.dashboard import content
from claude_restarter.cli.summaries import SessionSummary
from claude_restarter.errors import RestarterError
from claude_restarter.formatting import escape_unprintable
from claude_restarter.monitor import work

POLL_INTERVAL_SECONDS = 1
MAX_MESSAGE_LINE_COUNT = 3
KEY_LABELS = {"enter": "attach", "n": "now", "c": "cancel", "t": "then", "e": "edit", "shift+↑↓": "order", "q": "quit"}


class ConfirmScreen(ModalScreen[bool]):
    """Asks `question`. Only `y` confirms."""

    BINDINGS: ClassVar[list[BindingType]] = [("y,Y", "dismiss(True)"), ("n,N,escape,enter,q", "dismiss(False)")]

    def __init__(self, question: str) -> None:
        super().__init__()
        self._question = question

    @override
    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(rendering.render_text(self._question, "bold"))
            yield Static(_render_keys({"y": "yes", "n": "no"}))


class MessageScreen(ModalScreen[str]):
    """Asks for a message for `label`, starting from `text`. Its result is empty after Esc."""

    BINDINGS: ClassVar[list[BindingType]] = [("escape", "dismiss('')")]

    def __init__(self, label: str, text: str) -> None:
        super().__init__()
        self._label, self._text = label, text

    @override
    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(rendering.render_text(f"Queue for {self._label}", "bold"))
            yield Input(self._text, compact=True, select_on_focus=False)
            yield Static(_render_keys({"enter": "queue", "esc": "back"}))

    @on(Input.Submitted)
    def submit_message(self, event: Input.Submitted) -> None:
        """Close with the text."""
        self.dismiss(event.value)


class DashboardApp(App[None]):
    """Shows the quota, the sessions and the selected one. Actions apply to the ID that was selected at the key."""

    ENABLE_COMMAND_PALETTE = False
    CSS = """
    Screen { background: ansi_default; color: ansi_default; }
    #quota { height: auto; max-height: 40%; }
    #sessions { height: auto; max-height: 40%; padding: 0; border: none; border-top: solid ansi_bright_black;
        background: ansi_default; background-tint: transparent;
        color: ansi_default; text-wrap: nowrap; text-overflow: ellipsis; }
    #sessions > .option-list--option-highlighted { background: ansi_default; color: ansi_default; text-style: none; }
    #sessions, VerticalScroll { scrollbar-size-vertical: 1; scrollbar-gutter: stable;
        scrollbar-color: ansi_bright_black; scrollbar-background: ansi_default; }
    VerticalScroll { height: 1fr; border-top: solid ansi_bright_black; }
    #message, #keys { height: auto; }
    ModalScreen { align: center middle; background: transparent; }
    .dialog { width: 70; max-width: 100%; height: auto; padding: 0 1; border: round ansi_default;
        background: ansi_default; }
    Input { margin: 1 0; text-style: underline; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("n", "request_now"),
        Binding("c", "request_cancel"),
        Binding("t", "queue_message"),
        Binding("e", "edit_queue"),
        Binding("shift+up", "move_session(-1)"),
        Binding("shift+down", "move_session(1)"),
        Binding("pageup", "scroll_details(-1)", priority=True),
        Binding("pagedown", "scroll_details(1)", priority=True),
        Binding("q,ctrl+c", "quit"),
    ]

    def __init__(self) -> None:
        super().__init__(ansi_color=True)
        self._overview = content.Overview([], [], [], [])
        self._signature: object = None
        self._rows: list[Text] = []
        self._transcript_paths: list[Path] = []  # Of the selected session.
        self._refused_texts: dict[str, str] = {}  # By session ID: what could not be queued, which `t` offers again.
        self._sessions, self._details = OptionList(id="sessions"), VerticalScroll(can_focus=False)
        self._quota, self._detail_text, self._message = Static(id="quota"), Static(id="details"), Static(id="message")

    @override
    def compose(self) -> ComposeResult:
        yield self._quota
        yield self._sessions
        with self._details:
            yield self._detail_text
        yield self._message
        yield Static(_render_keys(KEY_LABELS), id="keys")

    def on_mount(self) -> None:
        """Show the sessions, and begin to poll for changes."""
        self._message.display = False
        self.reload_if_changed()
        self.set_interval(POLL_INTERVAL_SECONDS, self.reload_if_changed)

    def on_resize(self) -> None:
        """Lay the content out for the new width."""
        self._signature = None
        self.call_after_refresh(self.reload_if_changed)

    def reload_if_changed(self) -> None:
        """Load and show the overview, if anything in it may have changed.

        The selection stays with its session. If that is gone none is selected, so that no key reaches its neighbour.
        """
        if (signature := content.get_change_signature(self._transcript_paths)) != self._signature:
            selected, was_empty = self._get_selected(), not self._overview.sessions
            self._signature, self._overview = signature, content.load_overview()
            indexes = {each.view.id: index for index, each in enumerate(self._overview.sessions)}
            self._rows = content.render_rows(self._overview, self.size.width)
            self._sessions.set_options(map(Option, self._rows))
            first_index = 0 if was_empty and indexes else None
            self._sessions.highlighted = indexes.get(selected.view.id) if selected else first_index
            self._quota.update(content.render_quota(self._overview, self.size.width, self.size.height))
            self.draw_details()

    @on(OptionList.OptionHighlighted)
    def draw_details(self) -> None:
        """Show the selected session."""
        selected = self._get_selected()
        for index, row in enumerate(self._rows):  # Unlike a highlight, a pointer shows without colour.
            pointer = "› " if index == self._sessions.highlighted else "  "
            prompt = Text.assemble((pointer, "bold"), row, no_wrap=True, overflow="ellipsis")
            self._sessions.replace_option_prompt_at_index(index, prompt)
        record = selected.view.record if selected else None
        self._transcript_paths = work.list_transcripts(record) if record else []
        empty_text = Text("↑ and ↓ select a session." if self._rows else "No session is being watched.")
        self._detail_text.update(content.render_details(selected, self.size.width - 1) if selected else empty_text)

    @on(OptionList.OptionSelected)
    def attach_session(self) -> None:
        """Leave the screen to the session until the user detaches. `attach` replaces its process, so it is a child."""
        if selected := self._get_selected():
            try:
                resume.validate_attach_target(selected.view)  # The child's error would vanish with its screen.
            except RestarterError as error:
                self._show_result(_render_result(str(error), "red"))
            else:
                self._show_result(self._run_suspended(partial(_attach_in_child, selected.view.id)))

    def action_edit_queue(self) -> None:
        """Run `then --edit`."""
        if selected := self._get_selected():
            self._show_result(self._run_suspended(partial(then.edit_session_queue, selected.view.id)))

    def action_request_now(self) -> None:
        """Run `now`."""
        if selected := self._get_selected():
            self._run_in_thread(partial(requests.run_now, selected.view.id))

    def action_request_cancel(self) -> None:
        """Run `cancel`, after a confirmation."""
        if selected := self._get_selected():
            view = selected.view
            verb = "Remove the task" if view.is_task else "Forget" if view.is_over else "Cancel the wait of"

            def cancel_if_confirmed(is_confirmed: bool | None) -> None:
                if is_confirmed:
                    self._run_in_thread(partial(requests.run_cancel, view.id))

            self.push_screen(ConfirmScreen(f"{verb} {view.label} ({view.id})?"), cancel_if_confirmed)

    def action_queue_message(self) -> None:
        """Run `then` with a message that the user enters."""
        if selected := self._get_selected():
            view = selected.view

            def queue_text(text: str) -> str:
                try:
                    then.queue_messages(view.id, [text])
                except RestarterError:
                    self._refused_texts[view.id] = text
                    raise
                return f"Queued for {view.label}."

            screen = MessageScreen(f"{view.label} ({view.id})", self._refused_texts.pop(view.id, ""))
            self.push_screen(screen, lambda text: self._run_in_thread(partial(queue_text, text)) if text else None)

    def action_move_session(self, offset: int) -> None:
        """Run `order` with the selected session moved by `offset` rows. Those below the change stay unordered."""
        selected = self._get_selected()
        sessions = [each for each in self._overview.sessions if each.view.is_orderable]
        if selected not in sessions or not 0 <= (target := sessions.index(selected) + offset) < len(sessions):
            return
        ordered_count = sum(self._overview.get_rank(each) < len(self._overview.order) for each in sessions)
        sessions.insert(target, sessions.pop(target - offset))
        session_ids = [each.view.id for each in sessions[: max(ordered_count, target + 1, target - offset + 1)]]
        self._show_result(_get_result(partial(order.save_session_order, session_ids)))

    def action_scroll_details(self, page_count: int) -> None:
        """Scroll the selected session's details by `page_count` pages."""
        self._details.scroll_relative(y=page_count * self._details.size.height, animate=False)

    def _get_selected(self) -> SessionSummary | None:
        index = self._sessions.highlighted
        return self._overview.sessions[index] if index is not None and index < len(self._overview.sessions) else None

    def _run_in_thread(self, action: Callable[[], str]) -> None:
        """A monitor can take seconds to answer."""
        self.run_worker(lambda: self.call_from_thread(self._show_result, _get_result(action)), thread=True)

    def _run_suspended(self, action: Callable[[], str]) -> Text:
        with self.suspend():
            return _get_result(action)

    def _show_result(self, result: Text) -> None:
        self._message.update(result)
        self._message.display = bool(result)
        self.reload_if_changed()


def _get_result(action: Callable[[], str]) -> Text:
    """Return the start of what `action` reports, or of its error."""
    try:
        return _render_result(action(), "")
    except (RestarterError, OSError, click.ClickException, click.Abort) as error:
        return _render_result(str(error), "red")


def _render_result(text: str, style: str) -> Text:
    """An error can end with a table of sessions, which the dashboard shows already."""
    lines = text.partition("\nSESSION")[0].split("\n")[:MAX_MESSAGE_LINE_COUNT]
    return Text("\n".join(map(escape_unprintable, lines)), style)


def _attach_in_child(session_id: str) -> str:
    argv = [sys.executable, "-EP", "-m", "claude_restarter", "attach", session_id]
    return f"`claude-restarter attach {session_id}` failed." if subprocess.run(argv).returncode else ""


def _render_keys(labels: dict[str, str]) -> Columns:
    return Columns((Text.assemble((key, "bold"), f" {label}") for key, label in labels.items()), padding=(0, 2))
