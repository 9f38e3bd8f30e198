import os
from pathlib import Path
from typing import NamedTuple

import pytest

from experiments import cli
from experiments.common import command

SHARED = Path(os.environ.get("OSSD_SHARED", Path(__file__).parents[2] / "shared"))


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache_directory(tmp_path_factory):
    os.environ["OSSD_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    """The directory of real data, which is not part of the repository."""
    if not (SHARED / "data").is_dir():
        pytest.skip(f"needs the real data in {SHARED} (set OSSD_SHARED)")
    return SHARED


class Result(NamedTuple):
    """The exit status, standard output and standard error of a command."""

    status: int
    out: str
    err: str


@pytest.fixture
def ossd(capsys):
    """Runs `ossd ARGS...` in this process."""

    def run_command(*arguments):
        capsys.readouterr()
        status = command.run_with_error_handling(cli.dispatch_command, [str(argument) for argument in arguments])
        return Result(status, *capsys.readouterr())

    return run_command
