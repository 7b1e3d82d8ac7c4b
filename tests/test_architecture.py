"""The dependencies between modules, the use of libraries, and the complexity limit of the policy."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from radon.complexity import cc_visit

PACKAGE = "claude_restarter"
PACKAGE_DIRECTORY = Path(__file__).parents[1] / "src" / PACKAGE
# A layer may import only from itself and from later layers.
LAYERS = [
    "__main__", "cli", "demo", "launch", "backends", "monitor", "store", "policy", "install", "claude", "tmux",
    "system", "config", "paths", "errors", "formatting", PACKAGE,
]  # fmt: skip
STORE_READ_MODULES = (f"{PACKAGE}.store.records", f"{PACKAGE}.store.config_file")
MAX_POLICY_COMPLEXITY = 12


def get_module_name(path):
    return ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__")


TREES = {get_module_name(path): ast.parse(path.read_text()) for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))}


def get_layer(module):
    return module.split(".")[1] if "." in module else module


def list_import_nodes(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]


def list_imported_names(node):
    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
    return [prefix + alias.name for alias in node.names]


IMPORTS = {
    module: {name for node in list_import_nodes(tree) for name in list_imported_names(node)}
    for module, tree in TREES.items()
}
DEPENDENCIES = {
    module: {name if name in TREES else name.rpartition(".")[0] for name in names if name.startswith(PACKAGE)}
    for module, names in IMPORTS.items()
}


def find_imports(*prefixes):
    """Return each module and imported name where that name is, or is inside, one of `prefixes`."""
    dotted_prefixes = tuple(f"{prefix}." for prefix in prefixes)
    return [
        (module, name) for module, names in IMPORTS.items() for name in names if f"{name}.".startswith(dotted_prefixes)
    ]


def test_imports_point_to_later_layers():
    assert [
        (module, dependency)
        for module, dependencies in DEPENDENCIES.items()
        for dependency in dependencies
        if LAYERS.index(get_layer(dependency)) < LAYERS.index(get_layer(module))
    ] == []


def test_modules_have_no_import_cycle():
    TopologicalSorter(DEPENDENCIES).prepare()


def test_no_star_or_relative_import():
    assert [
        (module, node.lineno)
        for module, tree in TREES.items()
        for node in list_import_nodes(tree)
        if node.names[0].name == "*" or getattr(node, "level", 0)
    ] == []


@pytest.mark.parametrize(
    ("library", "allowed_layers"),
    [
        ("sqlite3", {"store"}),
        ("libtmux", {"tmux"}),
        ("psutil", {"system"}),
        ("click", {"cli", "demo"}),
        ("rich", {"cli"}),
        ("textual", {"cli"}),
    ],
)
def test_library_is_imported_only_by_its_layers(library, allowed_layers):
    layers = {get_layer(module) for module, _ in find_imports(library)}
    assert layers and layers <= allowed_layers


def test_lazy_imports_below_launch_are_of_standard_library():
    assert [
        (module, name)
        for module, tree in TREES.items()
        for node in list_import_nodes(tree)
        for name in list_imported_names(node)
        if node.is_lazy and get_layer(module) not in ("__main__", "cli", "launch")
        if name.partition(".")[0] not in sys.stdlib_module_names
    ] == []


@pytest.mark.parametrize(
    ("command", "is_eager"),
    [("run", True), ("enable", True), ("status -f", True), ("then --edit", True), ("now", False)],
)
def test_only_short_commands_import_lazily(command, is_eager):
    code = (
        f"import atexit, sys, {PACKAGE}.__main__ as m; atexit.register(lambda: print(sys.get_lazy_imports())); m.main()"
    )
    output = subprocess.check_output([sys.executable, "-c", code, *command.split(), "--help"], text=True)
    assert output.splitlines()[-1] == ("normal" if is_eager else "all")


def test_no_import_inside_function():
    assert [
        (module, node.name)
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and list_import_nodes(node)
    ] == []


def test_no_named_tuple():
    assert [
        module
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if {getattr(node, field, None) for field in ("id", "attr", "name")} & {"NamedTuple", "namedtuple"}
    ] == []


def test_no_private_standard_module():
    assert find_imports("posix", "_signal", "_socket", "_thread") == []


def test_backends_import_nothing_that_writes_to_store():
    forbidden_imports = set(find_imports(f"{PACKAGE}.store", f"{PACKAGE}.monitor.session_store"))
    forbidden_imports -= set(find_imports(*STORE_READ_MODULES))
    assert [(module, name) for module, name in forbidden_imports if get_layer(module) == "backends"] == []


@pytest.mark.parametrize("backend", ["pane", "plugin", "headless"])
def test_backend_is_not_imported_by_other_backends(backend):
    prefix = f"{PACKAGE}.backends.{backend}"
    importers = {module for module, _ in find_imports(prefix) if get_layer(module) == "backends"}
    assert [module for module in importers if not module.startswith(prefix)] == []


def test_policy_and_claude_do_no_io():
    standard_modules = "os", "sys", "io", "time", "subprocess", "pathlib", "shutil", "select", "signal", "socket"
    own_modules = [f"{PACKAGE}.{layer}" for layer in ("install", "tmux", "system", "paths")]
    io_calls = [
        (module, node.id)
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Name) and node.id in ("open", "print", "input") and isinstance(node.ctx, ast.Load)
    ]
    violations = find_imports(*standard_modules, *own_modules) + io_calls
    assert [(module, name) for module, name in violations if get_layer(module) in ("policy", "claude")] == []


def test_policy_functions_do_not_exceed_complexity_limit():
    blocks = [block for path in (PACKAGE_DIRECTORY / "policy").glob("*.py") for block in cc_visit(path.read_text())]
    assert {block.name: block.complexity for block in blocks if block.complexity > MAX_POLICY_COMPLEXITY} == {}
