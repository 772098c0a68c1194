"""Calling git."""

import os
import subprocess
from pathlib import Path

from treadle.errors import TreadleError


def git(root: Path, *arguments: str, stdin: str = "", **variables: str) -> str:
    """A command's output. Paths are never patterns, and `variables` add to the environment."""
    done = subprocess.run(
        ["git", "--literal-pathspecs", *arguments],
        cwd=root,
        env={**os.environ, **variables},
        input=os.fsencode(stdin),
        capture_output=True,
    )
    if done.returncode:
        raise TreadleError(f"git failed in {root}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout)
