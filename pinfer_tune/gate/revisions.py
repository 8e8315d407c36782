"""`git:` operands: a work tree and an environment for each revision, and its pytest benchmarks."""

import json
import os
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from pinfer_tune.errors import InputError
from pinfer_tune.files import read_json
from pinfer_tune.gate.commands import execute, in_shell
from pinfer_tune.gate.judging import Judged
from pinfer_tune.gate.live import FIRST_RUN_S, ROLES, Side, Terms, blaming, race
from pinfer_tune.gate.observed import Run
from pinfer_tune.gate.pytest_results import benchmarks_of
from pinfer_tune.measure.turns import LOCK_VARIABLE
from pinfer_tune.progress import Reporter
from pinfer_tune.runtime.launch import Launch
from pinfer_tune.runtime.watching import last_words

_HELPER = "_pinfer_tune_gate"  # in_suite.py, as a revision's pytest imports it
_INSTALL = "pip install --quiet --editable ."
# Short runs leave time for many pairs, and it is the pairs that show the noise.
_PYTEST = (
    "-m", "pytest", "-q", "-x", "--assert=plain", "-p", _HELPER, "-p", "no:cacheprovider",
    "--benchmark-only", "--benchmark-enable", "--benchmark-max-time=0.1",
    "--benchmark-min-rounds=3",
)  # fmt: skip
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
    shutil.copy(Path(__file__).with_name("in_suite.py"), packages / f"{_HELPER}.py")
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


def _default_build(project: Path) -> str | None:
    with suppress(OSError):
        text = (project / "pyproject.toml").read_bytes()
        if b"[project]" in text or b"[build-system]" in text:
            return _INSTALL
    return _INSTALL if (project / "setup.py").exists() else None


@dataclass(frozen=True)
class _Suite:
    root: Path  # of all that this side has
    project: Path
    checkout: str  # the user's own
    environment: dict[str, str]
    arguments: Sequence[str]
    reporter: Reporter

    def __call__(self, wanted: Collection[str] | None, timeout_s: float) -> Run:
        orders, results = self.root / "orders.json", self.root / "results.json"
        only = None if wanted is None else sorted(wanted)
        orders.write_text(json.dumps({"only": only, "checkout": self.checkout}))
        results.unlink(missing_ok=True)
        python = str(self.root / "env" / "bin" / "python")
        launch = Launch(
            (python, *_PYTEST, *self.arguments, f"--benchmark-json={results}"),
            self.environment | {"PINFER_TUNE_GATE_ORDERS": str(orders)},
        )
        with chdir(self.project):
            execute("pytest", launch, timeout_s, self.reporter)
        if not results.exists() or not results.stat().st_size:
            return {}
        content = read_json(results)
        if strays := content.get("strays"):
            raise InputError(
                f"its suite imported {strays[0]}, which is not of that revision; "
                "have --build install or compile the project"
            )
        return benchmarks_of(content, Path("its results"))


@contextmanager
def revision_sides(
    refs: Sequence[str], build: str | None, arguments: Sequence[str], reporter: Reporter
) -> Iterator[tuple[list[Side], list[str]]]:
    """Each side, built, and notes. Only for a worker."""
    if not find_spec("pytest_benchmark"):
        raise InputError("git: operands need pytest-benchmark; install pinfer-tune's gate extra")
    checkout, within = (_git("rev-parse", f"--show-{part}") for part in ("toplevel", "prefix"))
    commits = [_commit(ref) for ref in refs]
    notes = [f"The baseline is commit {commits[0][:12]}, and the candidate {commits[1][:12]}."]
    if _git("status", "--porcelain", "--untracked-files=no"):
        notes.append("The checkout has changes that are not committed; neither side has them.")
    for name in _HOOK_VARIABLES:
        os.environ.pop(name, None)
    with ExitStack() as stack:
        scratch = stack.enter_context(
            TemporaryDirectory(prefix="pinfer-tune-gate-", ignore_cleanup_errors=True)
        )
        sides: list[Side] = []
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
            sides.append(_Suite(root, project, checkout, environment, arguments, reporter))
        yield sides, notes


def compare_revisions(
    refs: Sequence[str], build: str | None, arguments: Sequence[str], terms: Terms
) -> Judged:
    with revision_sides(refs, build, arguments, terms.reporter) as ((baseline, candidate), notes):
        found = race(baseline, candidate, terms)
    if not found.checks:
        notes.append("If the baseline has benchmarks that did not run, name them with --suite.")
    return replace(found, notes=[*notes, *found.notes])
