"""Run with `python3 dev.py screenshots [DIRECTORY]`. It draws a made-up night, in a scratch home.

It writes the pictures in docs/ or, to DIRECTORY, all three views at two widths on both backgrounds.
"""

import asyncio
import io
import itertools
import os
import re
import sys
import tempfile
import time
from pathlib import Path

from rich.color import parse_rgb_hex
from rich.console import Console
from rich.terminal_theme import TerminalTheme

from claude_restarter.cli import rendering, report, summaries
from claude_restarter.cli.dashboard.app import DashboardApp
from claude_restarter.monitor import discovery
from claude_restarter.monitor.report import build_reports
from claude_restarter.store import logs
from support.night import create_night

DOCS_DIRECTORY = Path(__file__).resolve().parents[1] / "docs"
# Black, red, green, yellow, blue, magenta, cyan and white, as common terminals have them for each background.
PALETTES = {
    "dark": ("18181b", "dcdcdc", "000000 f06262 6ec878 e6c85a 6496fa c878dc 5ac8d7 dcdcdc"),
    "light": ("ffffff", "1e1e1e", "000000 c81e1e 147d32 966e00 1450c8 9628a0 00788c c8c8c8"),
}
THEMES = {
    name: TerminalTheme(
        parse_rgb_hex(background), parse_rgb_hex(text), list(map(parse_rgb_hex, colors.split())), [(120, 120, 120)] * 8
    )
    for name, (background, text, colors) in PALETTES.items()
}


def render_status(width):
    views = summaries.sort_sessions(discovery.list_sessions().sessions)
    log_lines = summaries.parse_log_lines(logs.read_last_lines(8, ()), views)
    return rendering.render_sessions(summaries.summarize_sessions(views), width), "", rendering.render_log(log_lines)


def render_report(width):
    since = time.time() - 86400
    return [report.render_report(build_reports(discovery.list_sessions().sessions, since), since, width, 10)]


def render_dashboard(width):
    async def capture_screen():
        app = DashboardApp()
        async with app.run_test(size=(width, 26 if width > 80 else 40)) as pilot:
            await pilot.pause(0.3)
            return app.screen._compositor.render_update(full=True, screen_stack=app._background_screens, simplify=True)

    return [asyncio.run(capture_screen())]


def save_picture(path, name, width, theme):
    console = Console(record=True, width=width, file=io.StringIO(), force_terminal=True, color_system="truecolor")
    for renderable in VIEWS[name](width):
        console.print(renderable)
    picture = console.export_svg(title=f"claude-restarter {name}", theme=THEMES[theme], unique_id=name)
    # With its `@font-face` rules, the picture would download a font.
    picture = re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL).replace(
        "Fira Code", "DejaVu Sans Mono, Menlo"
    )
    path.write_text(picture.replace("<svg ", '<svg xml:space="preserve" ', 1))


VIEWS = {"status": render_status, "report": render_report, "dashboard": render_dashboard}

with tempfile.TemporaryDirectory() as home:
    search_path = os.environ["PATH"]
    os.environ.clear()
    os.environ |= {"HOME": home, "PATH": search_path}
    with create_night():
        if len(sys.argv) == 1:
            for name in ("dashboard", "report"):
                save_picture(DOCS_DIRECTORY / f"{name}.svg", name, 100, "dark")
        for name, width, theme in itertools.product(VIEWS if sys.argv[1:] else (), (46, 120), THEMES):
            save_picture(Path(sys.argv[1]) / f"{name}-{width}-{theme}.svg", name, width, theme)
