"""A small real file system to fill up, which needs no privileges: a tmpfs in a user namespace."""

import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest


class SmallDisk:
    """Only commands that start with `entry` see it, in place of the folder. They start there."""

    def __init__(self, folder, holder):
        namespaces = [f"--target={holder}", "--user", "--mount", "--preserve-credentials"]
        self.entry = ["nsenter", *namespaces, "env", f"--chdir={folder}"]
        self.from_outside = Path(f"/proc/{holder}/root{folder}")
        self._ballast = self.from_outside / "ballast"

    def leave_free(self, size):
        self.make_room()
        self._ballast.write_bytes(bytes(shutil.disk_usage(self.from_outside).free - size))

    def make_room(self):
        self._ballast.unlink(missing_ok=True)


@contextmanager
def small_disk(folder):
    """A disk of 32 MB that starts with a copy of the folder's contents."""
    script = 'mount -t tmpfs -o size=32m tmpfs "$0" && cp -a . "$0" && echo ready && exec cat'
    with subprocess.Popen(
        ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder],
        cwd=folder,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs user namespaces")
        yield SmallDisk(folder, holder.pid)
