"""Runs the Windows tests under Wine, on Debian for x86-64. Everything is installed in `.wine`, not on the system."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WINE_DIRECTORY = ROOT / ".wine"
DEBIAN_ROOT, DRIVE_C = WINE_DIRECTORY / "debian", WINE_DIRECTORY / "prefix" / "drive_c"
WINE_BIN_DIRECTORY, LIBRARY_DIRECTORY = DEBIAN_ROOT / "usr/lib/wine", DEBIAN_ROOT / "usr/lib/x86_64-linux-gnu"
# claude.exe needs Wine 10, which is in Debian 13 and needs that release's C library.
DEBIAN_RELEASE, DEBIAN_PACKAGES = "trixie", ["libc6", "libunwind8", "libwine", "libz-mingw-w64", "patchelf", "wine64"]
# conda-forge has no Windows build of Python 3.15 or Node.js 26. Node.js only runs the wrapper script behind a shim.
PYTHON_VERSION = "3.14"
CONDA_ENVIRONMENTS = {"python": [f"python={PYTHON_VERSION}"], "shells": ["powershell=7", "nodejs=22"]}
ENVIRONMENT = {
    "HOME": str(WINE_DIRECTORY),
    "LANG": "C.UTF-8",
    "PATH": os.defpath,
    "USER": "tester",
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "winedbg.exe,winemenubuilder.exe=",
    "WINEPATH": r"C:\python;C:\python\Library\bin;C:\shells;C:\shells\powershell",
    "WINEPREFIX": str(DRIVE_C.parent),
}


def run_pytest(arguments, claude_path):
    """Install the working tree's package under Wine, run pytest with `arguments`, and return its exit code."""
    _set_up_wine()
    with tempfile.TemporaryDirectory(dir=WINE_DIRECTORY) as wheel_directory:
        _download_wheels(wheel_directory)
        sys.path.append(str(ROOT / "tests"))
        from support.offline import isolate_network

        print("network:", "loopback only" if isolate_network() else "NOT isolated; this system allows no namespace")
        install_arguments = [
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-warn-script-location",
            "--no-index",
            f"-fZ:{wheel_directory}",
        ]
        install_arguments.append("--ignore-requires-python")
        return _run_in_wine(
            ["python", *install_arguments, "--force-reinstall", "--no-deps", "claude-restarter"],
            ["python", *install_arguments, "claude-restarter", "pytest"],
            ["python", "-Xutf8", "-m", "pytest", *arguments],
            CLAUDE_UNDER_TEST=f"Z:{claude_path}",
        )


def _set_up_wine():
    stamp_file = WINE_DIRECTORY / "done"
    if stamp_file.exists() and stamp_file.read_text() == repr(CONDA_ENVIRONMENTS):
        return
    if missing_programs := [name for name in ("apt-get", "dpkg-deb", "micromamba") if not shutil.which(name)]:
        sys.exit(f"could not set up Wine without {' and '.join(missing_programs)}; see docs/windows.md")
    print(f"Setting up Wine in {WINE_DIRECTORY}", flush=True)
    shutil.rmtree(WINE_DIRECTORY, ignore_errors=True)
    DRIVE_C.parent.mkdir(parents=True)
    with tempfile.TemporaryDirectory(dir=WINE_DIRECTORY) as temporary_directory:
        for package in _download_debian_packages(Path(temporary_directory)):
            subprocess.check_call(["dpkg-deb", "--extract", package, DEBIAN_ROOT])
        _relocate_binaries()
        # Disabling mscoree and mshtml suppresses the prompts to download Mono and Gecko.
        if _run_in_wine(["wineboot", "--init"], WINEDLLOVERRIDES=f"mscoree,mshtml,{ENVIRONMENT['WINEDLLOVERRIDES']}"):
            sys.exit("could not start Wine")
        for name, packages in CONDA_ENVIRONMENTS.items():
            channel_options = [
                "--root-prefix",
                temporary_directory,
                "--platform=win-64",
                "--override-channels",
                "--channel=conda-forge",
            ]
            subprocess.check_call(
                ["micromamba", "create", "-qy", *channel_options, "--prefix", DRIVE_C / name, *packages]
            )
    # micromamba may have put pip where Linux keeps it, and `lib` would shadow `Lib`.
    shutil.rmtree(DRIVE_C / "python/lib", ignore_errors=True)
    _run_pip("install", "--target", DRIVE_C / "python/Lib/site-packages", "--no-compile", "pip")
    stamp_file.write_text(repr(CONDA_ENVIRONMENTS))


def _download_debian_packages(temporary_directory):
    """Download DEBIAN_PACKAGES from the system's mirror into `temporary_directory`, and return their paths."""
    query_command = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    mirror = next(
        (uri for uri in subprocess.check_output(query_command, text=True).split() if uri.endswith("/debian/")), None
    )
    if not mirror:
        sys.exit("could not set up Wine: apt has no Debian mirror configured; see docs/windows.md")
    (temporary_directory / "lists/partial").mkdir(parents=True)
    keyring_option = "signed-by=/usr/share/keyrings/debian-archive-keyring.gpg"
    (temporary_directory / "wine.list").write_text(f"deb [{keyring_option}] {mirror} {DEBIAN_RELEASE} main\n")
    settings = {
        "APT::Sandbox::User": "root",
        "Dir::Cache": temporary_directory,
        "Dir::Etc::SourceList": os.devnull,
        "Dir::Etc::SourceParts": temporary_directory,
        "Dir::State::Lists": temporary_directory / "lists",
        "Dir::State::Status": os.devnull,
    }
    apt_command = ["apt-get", "-qq", *(f"--option={name}={value}" for name, value in settings.items())]
    for subcommand in (["update"], ["download", *DEBIAN_PACKAGES]):
        subprocess.check_call([*apt_command, *subcommand], cwd=temporary_directory)
    return list(temporary_directory.glob("*.deb"))


def _relocate_binaries():
    """Patch the extracted packages so that they run from DEBIAN_ROOT without being installed."""
    loader = LIBRARY_DIRECTORY / "ld-linux-x86-64.so.2"
    patchelf_command = [loader, "--library-path", LIBRARY_DIRECTORY, DEBIAN_ROOT / "usr/bin/patchelf", "--force-rpath"]
    for name in ("wine64", "wineserver64"):
        subprocess.check_call(
            [
                *patchelf_command,
                "--set-rpath",
                LIBRARY_DIRECTORY,
                "--set-interpreter",
                loader,
                WINE_BIN_DIRECTORY / name,
            ]
        )
    (WINE_BIN_DIRECTORY / "wineserver64").replace(WINE_BIN_DIRECTORY / "wineserver")
    (DEBIAN_ROOT / "usr/share/wine/wine").symlink_to(".")  # wineserver expects its tables one level deeper.
    zlib = bytearray((DEBIAN_ROOT / "usr/x86_64-w64-mingw32/lib/zlib1.dll").read_bytes())
    zlib[64:96] = b"Wine builtin DLL".ljust(32, b"\0")  # Wine loads only marked DLLs from its directory.
    (LIBRARY_DIRECTORY / "wine/x86_64-windows/zlib1.dll").write_bytes(zlib)


def _download_wheels(wheel_directory):
    """Put Windows wheels of the package, its dependencies and pytest in `wheel_directory`."""
    # pip evaluates environment markers for the host, so they are removed; click requires colorama through one.
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = [requirement.partition(";")[0] for requirement in requirements]
    platform_options = ["--platform=win_amd64", f"--python-version={PYTHON_VERSION}", "--only-binary=:all:"]
    _run_pip(
        "download",
        "--dest",
        wheel_directory,
        "--constraint",
        ROOT / "requirements.lock",
        *platform_options,
        *names,
        "colorama",
        "pytest",
    )
    with tempfile.TemporaryDirectory(dir=WINE_DIRECTORY) as source_directory:
        _copy_source_without_lazy_imports(Path(source_directory))
        _run_pip("wheel", "--wheel-dir", wheel_directory, "--no-deps", source_directory)


def _copy_source_without_lazy_imports(target_directory):
    """Copy the project to `target_directory`, and remove the `lazy` keyword, which Python 3.14 cannot parse."""
    for name in ("src", "shell", "pyproject.toml", "README.md", "LICENSE", "NOTICE"):
        (ROOT / name).copy_into(target_directory)
    for path in target_directory.rglob("*.py"):
        path.write_text(re.sub(r"(?m)^( *)lazy (?=import |from )", r"\1", path.read_text()))


def _run_pip(*arguments):
    subprocess.check_call([ROOT / ".venv/bin/python", "-m", "pip", "--quiet", *arguments])


def _run_in_wine(*commands, **variables):
    """Run `commands` until one fails and return its exit code, or 0. Then kill every process of this Wine prefix."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    silent_options = {
        "env": ENVIRONMENT | variables,
        **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL),
    }
    subprocess.call([WINE_BIN_DIRECTORY / "wineserver", "--persistent"], **silent_options)
    try:
        # Wine's services start with the first program, and would keep its output open.
        subprocess.call([WINE_BIN_DIRECTORY / "wine64", "cmd", "/c", "exit"], **silent_options)
        return next(filter(None, (_run_through_pipe(command, variables) for command in commands)), 0)
    finally:
        for option in ("--kill", "--wait"):
            subprocess.call([WINE_BIN_DIRECTORY / "wineserver", option], **silent_options)


def _run_through_pipe(command, variables):
    """Run `command` and return its exit code. Its output is piped, so it behaves alike on a terminal and in a log."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        [WINE_BIN_DIRECTORY / "wine64", *command], env=ENVIRONMENT | variables, cwd=ROOT, **streams
    ) as process:
        relay = subprocess.Popen(["cat"], stdin=process.stdout)
    with suppress(subprocess.TimeoutExpired):
        relay.wait(1)
    return process.returncode
