"""Two new environments. Each takes a build of the C code, so the tests share them."""

import shutil
import sys

import pytest
from install.isolation import copy_repository, new_environment, run


@pytest.fixture(scope="session")
def from_wheel(tmp_path_factory):
    """The core alone. The wheel is built from the source distribution, so that is checked too."""
    folder = tmp_path_factory.mktemp("wheel")
    repository = copy_repository(folder)
    run(sys.executable, "-m", "build", "--outdir", folder / "dist", cwd=repository)
    shutil.rmtree(repository)
    return new_environment(folder, next((folder / "dist").glob("*.whl")))


@pytest.fixture(scope="session")
def from_git(tmp_path_factory):
    """The core from a git URL, with none of its extras, and the example plugin from its folder."""
    folder = tmp_path_factory.mktemp("git")
    repository = copy_repository(folder)
    example = f"{repository}/examples/plugin[test]"
    programs = new_environment(folder, f"git+{repository.as_uri()}", example)
    shutil.rmtree(repository)
    return programs
