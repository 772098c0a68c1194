"""Damaging DVC's objects as a disk would: with no change of size, time or mode."""

import hashlib
import os


def largest(folder):
    return max(folder.iterdir(), key=lambda path: path.stat().st_size)


def cached(root, path):
    """The object in a project's cache that has a file's contents."""
    name = hashlib.md5(path.read_bytes()).hexdigest()
    return root / ".dvc/cache/files/md5" / name[:2] / name[2:]


def damage(path):
    status = path.stat()
    path.chmod(0o644)
    with path.open("r+b") as file:
        file.seek(status.st_size // 2)
        (byte,) = file.read(1)
        file.seek(status.st_size // 2)
        file.write(bytes([byte ^ 1]))
    path.chmod(status.st_mode)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def damaged_objects(folder):
    """Those in any cache or remote under a folder."""
    return [
        path
        for path in folder.glob("**/files/md5/*/*")
        if hashlib.md5(path.read_bytes()).hexdigest() != path.parent.name + path.stem
    ]
