"""Compares two `git:` revisions. Each gets its own work tree, environment and build."""

import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager, suppress
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from pinfer_tune.gate.checks import short_list
from pinfer_tune.gate.commands import run_shell
from pinfer_tune.gate.live import (
    FIRST_RUN_TIMEOUT_S,
    ROLES,
    RunSettings,
    Wanted,
    compare_live,
    errors_of,
)
from pinfer_tune.gate.measurements import Run
from pinfer_tune.gate.result import Findings
from pinfer_tune.gate.suite_runner import PLUGIN_MODULE, Suite, run_together
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.turns import LOCK_VARIABLE
from pinfer_tune.targets.external.watching import last_words

_INSTALL = "pip install --quiet --editable ."
_HOOK_VARIABLES = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")  # a git hook sets these


def _git(*arguments: str | Path) -> str:
    command = ["git", "-c", f"core.hooksPath={os.devnull}", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    except FileNotFoundError as error:
        raise InputError("git: operands need git, which is not on PATH") from error
    if done.returncode:
        raise InputError(f"git: {last_words(os.fsdecode(done.stderr))}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def _resolve_commit(ref: str) -> str:
    try:
        return _git("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    except InputError as error:
        raise InputError(
            f"there is no revision {ref!r} here; in a shallow clone, fetch it first"
        ) from error


@contextmanager
def _work_tree(commit: str, tree: Path) -> Iterator[None]:
    try:
        _git("worktree", "add", "--quiet", "--detach", tree, commit)
        if (tree / ".gitmodules").exists():
            _git("-C", tree, "submodule", "update", "--init", "--recursive")
        yield
    finally:
        with suppress(InputError):
            _git("worktree", "remove", "--force", "--force", tree)


def _make_environment(folder: Path) -> dict[str, str]:
    """Creates a virtual environment that falls back on our packages. Returns its variables."""
    has_pip = bool(find_spec("pip"))
    venv.create(folder, symlinks=True, with_pip=not has_pip)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    ours = [p for p in (site.getusersitepackages(), *site.getsitepackages()) if p in sys.path]
    # pip reads this file again, and keeps what it then adds to the path out of isolated builds.
    # With the empty set, a folder is added each time. The ~ makes Python read this file last,
    # after the .pth of an editable install.
    lines = [f"import site; site.addsitedir({path!a}, set())\n" for path in ours]
    (packages / "~inherited.pth").write_text("".join(lines))
    shutil.copy(Path(__file__).with_name("suite_plugin.py"), packages / f"{PLUGIN_MODULE}.py")
    # The scripts on our PATH would run our own interpreter, and install into our environment.
    for script, module in (("pip", "pip"), ("pip3", "pip"), ("pytest", "pytest")):
        path, python = folder / "bin" / script, shlex.quote(str(folder / "bin" / "python"))
        path.write_text(f'#!/bin/sh\nexec {python} -m {module} "$@"\n')
        path.chmod(0o755)
    return {
        "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "VIRTUAL_ENV": str(folder),
        "PYTHONSAFEPATH": "",
        "PYTHONDONTWRITEBYTECODE": "",
    }


def _modules_installed_from(checkout: Path) -> list[str]:
    """The top-level modules of what pip has installed from that folder, or from one in it."""
    start, names = f'"{checkout.as_uri()}', set()
    for found in distributions():
        origin = found.read_text("direct_url.json") or ""
        if '"dir_info"' in origin and re.search(f'{re.escape(start)}[/"]', origin):
            files = (file for file in found.files or () if file.suffix in (".py", ".so"))
            names |= {file.parts[0].partition(".")[0] for file in files}
    return sorted(name for name in names if name and not name.startswith("__editable__"))


def _default_build(project: Path) -> str | None:
    with suppress(OSError):
        text = (project / "pyproject.toml").read_bytes()
        if b"[project]" in text or b"[build-system]" in text:
            return _INSTALL
    return _INSTALL if (project / "setup.py").exists() else None


def compare_revisions(
    refs: Sequence[str],
    build: str | None,
    arguments: Sequence[str],
    serial: bool,
    settings: RunSettings,
) -> Findings:
    """This must run in a worker process, as `watched` explains."""
    if not find_spec("pytest_benchmark"):
        raise InputError("git: operands need pytest-benchmark; install pinfer-tune's gate extra")
    checkout, subfolder = (_git("rev-parse", f"--show-{part}") for part in ("toplevel", "prefix"))
    commits = [_resolve_commit(ref) for ref in refs]
    notes = [f"The baseline is commit {commits[0][:12]}, and the candidate {commits[1][:12]}."]
    if _git("status", "--porcelain", "--untracked-files=no"):
        notes.append("The checkout has changes that are not committed; neither side has them.")
    modules, reporter = _modules_installed_from(Path(checkout)), settings.reporter
    for name in _HOOK_VARIABLES:
        os.environ.pop(name, None)
    suites: dict[str, Suite] = {}

    def run_pair(wanted: Wanted, timeout_s: float, order: Sequence[str]) -> dict[str, Run]:
        runs: dict[str, Run] = {}
        for roles in [[role] for role in order] if serial else [order]:
            runs |= run_together([suites[role] for role in roles], wanted, timeout_s, reporter)
        return runs

    scratch_folder = TemporaryDirectory(prefix="pinfer-tune-gate-", ignore_cleanup_errors=True)
    with scratch_folder as scratch, ExitStack() as work_trees:
        # The folders' names are equally long, since the size of the environment can move a timing.
        for role, commit, folder in zip(ROLES, commits, "ab", strict=True):
            root = Path(scratch, folder).resolve()
            with errors_of(role), reporter.task(f"Building the {role}"):
                work_trees.enter_context(_work_tree(commit, root / "tree"))
                if not (project := root / "tree" / subfolder).is_dir():
                    raise InputError(f"it has no folder {subfolder}")
                environment = _make_environment(root / "env") | {LOCK_VARIABLE: str(root)}
                if line := _default_build(project) if build is None else build:
                    with chdir(project):
                        run_shell("its build", line, environment, FIRST_RUN_TIMEOUT_S, reporter)
            suites[role] = Suite(role, root, project, checkout, environment, arguments, modules)
        found = compare_live(run_pair, settings, warm_up=False)  # pytest-benchmark does its own
    if skipped := suites["baseline"].skipped & suites["candidate"].skipped:
        notes.append(f"Skipped on both sides, so not compared: {short_list(sorted(skipped))}.")
    if not found.checks:
        notes.append("If the baseline has benchmarks that did not run, name them with --suite.")
    found.notes = notes + found.notes
    return found
