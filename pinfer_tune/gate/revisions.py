"""`git:` operands: a work tree, an environment and a build for each revision."""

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
from dataclasses import replace
from functools import partial
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from pinfer_tune.gate.commands import execute, in_shell
from pinfer_tune.gate.judging import Judged, listed
from pinfer_tune.gate.live import FIRST_RUN_S, ROLES, Terms, blaming, race
from pinfer_tune.gate.suites import HELPER, Suite, run_pair
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.turns import LOCK_VARIABLE
from pinfer_tune.targets.external.watching import last_words

_INSTALL = "pip install --quiet --editable ."
_HOOK_VARIABLES = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")  # they name the user's checkout


def _git(*arguments: str | Path) -> str:
    command = ["git", "-c", f"core.hooksPath={os.devnull}", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    except FileNotFoundError as error:
        raise InputError("git: operands need git, which is not on PATH") from error
    if done.returncode:
        raise InputError(f"git: {last_words(os.fsdecode(done.stderr))}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def _commit(ref: str) -> str:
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
    """What it lacks comes from our own, so the two sides share what neither has pinned."""
    has_pip = bool(find_spec("pip"))
    venv.create(folder, symlinks=True, with_pip=not has_pip)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    ours = [p for p in (site.getusersitepackages(), *site.getsitepackages()) if p in sys.path]
    # By its name it is read last, after an editable install's own.
    (packages / "~inherited.pth").write_text(f"import site; list(map(site.addsitedir, {ours!a}))\n")
    shutil.copy(Path(__file__).with_name("in_suite.py"), packages / f"{HELPER}.py")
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


def _installed_from(checkout: Path) -> list[str]:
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


@contextmanager
def _built(
    refs: Sequence[str], build: str | None, arguments: Sequence[str], reporter: Reporter
) -> Iterator[tuple[list[Suite], list[str]]]:
    """Each side, and notes."""
    if not find_spec("pytest_benchmark"):
        raise InputError("git: operands need pytest-benchmark; install pinfer-tune's gate extra")
    checkout, within = (_git("rev-parse", f"--show-{part}") for part in ("toplevel", "prefix"))
    commits = [_commit(ref) for ref in refs]
    notes = [f"The baseline is commit {commits[0][:12]}, and the candidate {commits[1][:12]}."]
    if _git("status", "--porcelain", "--untracked-files=no"):
        notes.append("The checkout has changes that are not committed; neither side has them.")
    installed = _installed_from(Path(checkout))
    for name in _HOOK_VARIABLES:
        os.environ.pop(name, None)
    with ExitStack() as stack:
        scratch = stack.enter_context(
            TemporaryDirectory(prefix="pinfer-tune-gate-", ignore_cleanup_errors=True)
        )
        sides: list[Suite] = []
        # The folders' names are equally long, since the size of the environment can move a timing.
        for role, commit, folder in zip(ROLES, commits, "ab", strict=True):
            root = Path(scratch, folder).resolve()
            with blaming(role), reporter.task(f"Building the {role}"):
                stack.enter_context(_work_tree(commit, root / "tree"))
                if not (project := root / "tree" / within).is_dir():
                    raise InputError(f"it has no folder {within}")
                environment = _make_environment(root / "env") | {LOCK_VARIABLE: str(root)}
                if line := _default_build(project) if build is None else build:
                    with chdir(project):
                        execute("its build", in_shell(line, environment), FIRST_RUN_S, reporter)
            sides.append(Suite(root, project, checkout, environment, arguments, installed))
        yield sides, notes


def compare_revisions(
    refs: Sequence[str], build: str | None, arguments: Sequence[str], serial: bool, terms: Terms
) -> Judged:
    """Only for a worker."""
    with _built(refs, build, arguments, terms.reporter) as (suites, notes):
        # pytest-benchmark warms each benchmark up itself.
        found = race(partial(run_pair, suites, serial, terms.reporter), terms, warm_up=False)
    if skipped := suites[0].skipped & suites[1].skipped:
        notes.append(f"Skipped on both sides, so not compared: {listed(sorted(skipped))}.")
    if not found.checks:
        notes.append("If the baseline has benchmarks that did not run, name them with --suite.")
    return replace(found, notes=[*notes, *found.notes])
