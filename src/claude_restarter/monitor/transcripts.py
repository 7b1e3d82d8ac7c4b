"""Find a conversation's transcripts, and summarize them whole."""

import glob
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path

from claude_restarter import paths
from claude_restarter.claude import permissions
from claude_restarter.claude.arguments import Option
from claude_restarter.claude.summary import TranscriptSummary, read_denied_tools, summarize_transcript
from claude_restarter.errors import RestarterError
from claude_restarter.monitor.claude_processes import CONVERSATION_ID
from claude_restarter.store.records import SessionRecord
from claude_restarter.system import files

_DEFINITION_OPTIONS = ("--add-dir", "--plugin-dir", "--plugin-dir-no-mcp")


def find_transcript(claude_directory: Path, conversation_id: str | None) -> Path | None:
    """Return the most recently written transcript of `conversation_id`."""
    if conversation_id and CONVERSATION_ID.fullmatch(conversation_id):
        return max(paths.find_transcripts(claude_directory, conversation_id), key=get_write_time, default=None)
    return None


def has_transcript(record: SessionRecord) -> bool:
    """Return whether Claude Code has stored the current conversation of `record`."""
    return find_transcript(paths.get_claude_directory(record.config_dir), record.conversation_id) is not None


def list_transcripts(config_dir: str | None, conversation_ids: Iterable[str | None]) -> list[Path]:
    """Return the transcript of each of `conversation_ids` that has one, in that order."""
    claude_directory = paths.get_claude_directory(config_dir)
    return [path for each in dict.fromkeys(conversation_ids) if (path := find_transcript(claude_directory, each))]


def list_agent_transcripts(main_paths: list[Path], since: float) -> list[Path]:
    """Return the transcripts of the subagents of `main_paths` that changed at or after the Unix time `since`."""
    agent_paths = (each for path in main_paths for each in path.with_suffix("").rglob("*.jsonl"))
    return [path for path in agent_paths if get_write_time(path) >= since]


def get_write_time(path: Path) -> float:
    """Return the Unix time of the last write to the transcript `path`, or 0 if it has been deleted."""
    return files.get_modification_time(path) or 0


def load_summary(
    config_dir: str | None, conversation_ids: list[str | None], since: float, tool_call_ids: Collection[str] = ()
) -> TranscriptSummary | None:
    """Summarize the whole transcripts for the process that started at `since`. A fork is listed after its source."""
    transcripts = list_transcripts(config_dir, conversation_ids)
    return summarize_transcript(_read_lines(transcripts, since), since, tool_call_ids) if transcripts else None


def add_unrecorded_denials(summary: TranscriptSummary, config_dir: str | None, options: list[Option]) -> None:
    """Add to `summary` the deny rules that its transcript lacks, from the definitions of its commands and skills."""
    if summary.unrecorded_denials_cwd is None:
        return
    cwd, claude_directory = Path(summary.unrecorded_denials_cwd), paths.get_claude_directory(config_dir)
    option_paths = [cwd / path for each in options if each.name in _DEFINITION_OPTIONS for path in each.values]
    roots = [claude_directory, *claude_directory.glob("plugins/cache/*/*/*"), *option_paths]
    roots += [each / ".claude" for each in (cwd, *cwd.parents, *option_paths)]
    for name in {glob.escape(each.rpartition(":")[2].rpartition("/")[2]) for each in summary.command_names if each}:
        for root, pattern in product(roots, (f"commands/**/{name}.md", f"skills/{name}/SKILL.md")):
            for path in root.glob(pattern, recurse_symlinks=True):
                with suppress(RestarterError):
                    definition = (files.read_file(path, files.MAX_LINE_BYTES) or b"").decode("utf-8-sig", "replace")
                    summary.denied_tools += permissions.parse_deny_rules(definition)


def load_denied_tools(config_dir: str | None, conversation_id: str | None, since: float) -> list[str]:
    """Return the tool's name for each call in `conversation_id` that was denied at or after `since`."""
    return read_denied_tools(_read_lines(list_transcripts(config_dir, [conversation_id]), since), since)


def _read_lines(main_paths: list[Path], since: float) -> Iterator[bytes]:
    """Yield the lines of `main_paths`, then those of their subagents that changed at or after `since`."""
    for path in (*main_paths, *list_agent_transcripts(main_paths, since)):
        with suppress(OSError), path.open("rb") as file:
            yield from file
