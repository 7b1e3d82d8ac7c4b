"""Resolution of actions to key sequences under the user's `keybindings.json`."""

from enum import Enum, auto
from typing import Any

from msgspec import Struct

ESCAPE = "\x1b"
Keystroke = tuple[frozenset[str], str]  # The modifiers, and the key.
Chord = tuple[Keystroke, ...]
Bindings = dict[tuple[str, Chord], str | None]  # Maps a context and a chord to an action, or to None if unbound.


class Key(Enum):
    """An action that a key press performs."""

    SUBMIT = auto()
    STASH = auto()
    CLOSE_DIALOG = auto()
    LEAVE_AGENTS = auto()
    STOP_COUNTDOWN = auto()
    STOP_COUNTDOWN_UNDER_DRAFT = auto()
    CLOSE_LIST = auto()
    JUMP_TO_BOTTOM = auto()
    ERASE_LINE = auto()
    BACKSPACE = auto()
    DELETE = auto()
    MOVE_LEFT = auto()
    MOVE_RIGHT = auto()


class _KeySpec(Struct, frozen=True):
    context: str
    action: str | None  # None for a built-in key, which works unless it is bound to an action.
    default_chords: tuple[str, ...]
    overlapping_contexts: tuple[str, ...] = ("Scroll", "Task", "Global")
    compatible_actions: tuple[str | None, ...] = ()
    forbidden_keys: tuple[str, ...] = ()


_KEY_SPECS = {
    Key.SUBMIT: _KeySpec("Chat", "chat:submit", ("enter", "ctrl+x enter")),
    Key.STASH: _KeySpec("Chat", "chat:stash", ("ctrl+s",)),
    Key.CLOSE_DIALOG: _KeySpec(
        "Confirmation",
        "confirm:no",
        ("escape",),
        overlapping_contexts=("Select", "Settings", "Global"),
        compatible_actions=(None, "select:cancel"),
        forbidden_keys=("enter", "space", *"123456789"),  # In a menu, these select a row regardless of bindings.
    ),
    Key.LEAVE_AGENTS: _KeySpec("Agents", None, ("escape",), ()),
    Key.STOP_COUNTDOWN: _KeySpec("Chat", "chat:cancel", ("escape", "ctrl+c")),
    Key.STOP_COUNTDOWN_UNDER_DRAFT: _KeySpec("Chat", None, ("ctrl+c",)),
    Key.CLOSE_LIST: _KeySpec("Autocomplete", "autocomplete:dismiss", ("escape",), ("Chat", "Global"), ("chat:cancel",)),
    Key.JUMP_TO_BOTTOM: _KeySpec("Scroll", "scroll:bottom", ("ctrl+end",), ("Chat", "Global")),
    Key.ERASE_LINE: _KeySpec("Chat", None, ("ctrl+u",)),
    Key.BACKSPACE: _KeySpec("Chat", None, ("backspace",)),
    Key.DELETE: _KeySpec("Chat", None, ("delete",)),
    Key.MOVE_LEFT: _KeySpec("Chat", None, ("left",)),
    Key.MOVE_RIGHT: _KeySpec("Chat", None, ("right",)),
}
_KEY_ALIASES = {
    **dict.fromkeys(["opt", "option", "meta"], "alt"),
    **dict.fromkeys(["cmd", "command", "win"], "super"),
    "control": "ctrl",
    "esc": "escape",
    "return": "enter",
    "del": "delete",
    "↑": "up",
    "↓": "down",
    "←": "left",
    "→": "right",
}
_MODIFIER_BITS = {"shift": 1, "alt": 2, "ctrl": 4, "super": 8}
_KEY_CHARACTERS = {"enter": "\r", "escape": ESCAPE, "tab": "\t", "space": " ", "backspace": "\x7f"}
_CSI_FINAL_BYTES = {"up": "A", "down": "B", "right": "C", "left": "D", "end": "F", "home": "H"}
_RESERVED_KEYS = ("ctrl+c", "ctrl+d", "ctrl+m", "ctrl+z", "ctrl+\\")  # Claude Code ignores bindings for these.


def parse_key_bindings(content: dict[str, Any]) -> dict[Key, str]:
    """Return the sequence for each `Key` that has an unambiguous binding in `content`, a parsed `keybindings.json`."""
    bindings = _parse_bindings(content)
    sequences = {}
    for key, spec in _KEY_SPECS.items():
        user_chords = [chord for (_, chord), action in bindings.items() if action and action == spec.action]
        defaults = [_parse_chord(name) for name in spec.default_chords]
        # Secondary defaults come last, because older versions lack them.
        chords = (defaults[0], *user_chords, *defaults[1:])
        usable = [chord for chord in chords if _is_chord_usable(spec, chord, chord in defaults, bindings)]
        if sequence := next(filter(None, map(_encode_chord, usable)), None):
            sequences[key] = sequence
    return sequences


def _parse_bindings(content: dict[str, Any]) -> Bindings:
    """Return the bindings in `content`. As in Claude Code, one malformed block invalidates the whole file."""
    try:
        blocks = [(block["context"], block["bindings"].items()) for block in content["bindings"]]
        bindings = {(context, _parse_chord(name)): action for context, keys in blocks for name, action in keys}
    except LookupError, TypeError, AttributeError:
        return {}
    reserved = {_parse_chord(name)[0] for name in _RESERVED_KEYS}
    return {key: action for key, action in bindings.items() if key[1] and reserved.isdisjoint(key[1])}


def _parse_chord(name: str) -> Chord:
    keystrokes = [[_KEY_ALIASES.get(part, part) for part in keystroke.split("+")] for keystroke in name.lower().split()]
    return tuple((frozenset(parts) & set(_MODIFIER_BITS), _find_base_key(parts)) for parts in keystrokes)


def _find_base_key(parts: list[str]) -> str:
    return next((part for part in reversed(parts) if part not in _MODIFIER_BITS), "")


def _is_chord_usable(spec: _KeySpec, chord: Chord, is_default: bool, bindings: Bindings) -> bool:
    is_bound = bindings.get((spec.context, chord), spec.action if is_default else "") == spec.action
    contexts = (spec.context, *spec.overlapping_contexts)
    active = [(other, action) for (context, other), action in bindings.items() if context in contexts]
    is_forbidden = any(name in spec.forbidden_keys for _, name in chord)
    return is_bound and not is_forbidden and not any(_has_conflict(spec, chord, *binding) for binding in active)


def _has_conflict(spec: _KeySpec, chord: Chord, other: Chord, action: str | None) -> bool:
    if other == chord:
        return action not in (spec.action, *spec.compatible_actions)
    return action is not None and other[: len(chord)] == chord[: len(other)]  # One is a prefix of the other.


def _encode_chord(chord: Chord) -> str | None:
    keystrokes = [_encode_keystroke(*keystroke) for keystroke in chord]
    return "".join(keystrokes) if all(keystrokes) else None


def _encode_keystroke(modifiers: frozenset[str], name: str) -> str:
    """Return the terminal sequence for the key `name` with `modifiers`, or "" if it has none."""
    modifier_code = 1 + sum(_MODIFIER_BITS[modifier] for modifier in modifiers)
    character = _KEY_CHARACTERS.get(name, name)
    if name in _CSI_FINAL_BYTES:
        return f"\x1b[1;{modifier_code}{_CSI_FINAL_BYTES[name]}" if modifiers else f"\x1b[{_CSI_FINAL_BYTES[name]}"
    if name == "delete" and not modifiers:
        return "\x1b[3~"
    if len(character) != 1:
        return ""
    if not modifiers:
        return character
    if modifiers == {"ctrl"} and "a" <= character <= "z" and character not in "hij":
        return chr(ord(character) - 96)
    return f"\x1b[{ord(character)};{modifier_code}u"
