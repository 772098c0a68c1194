"""The README's `pip install .` resolves quickly, with no constraints file."""

import json
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def resolve(python, report, *arguments):
    """The versions that pip would install into an empty environment, and its output."""
    options = ["--dry-run", "--ignore-installed", "--disable-pip-version-check", "--report", report]
    done = subprocess.run(
        [python, "-m", "pip", "install", *options, *arguments],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
    chosen = [one["metadata"] for one in json.loads(report.read_bytes())["install"]]
    return {one["name"]: one["version"] for one in chosen}, done.stdout


def publish(folder, name, version, *requirements):
    """A wheel with nothing but its requirements."""
    stem = f"{name.replace('-', '_')}-{version}"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", "Provides-Extra: s3"]
    lines += [f"Requires-Dist: {one}" for one in requirements]
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")


def test_pip_tries_one_aiobotocore_when_boto3_is_ahead_of_it(tmp_path):
    """On stand-ins for future releases. A venv of Python 3.11 has the pip that tried them all."""
    for number in range(20):
        publish(tmp_path, "botocore", f"1.99.{number}")
        publish(tmp_path, "boto3", f"1.99.{number}", f"botocore>=1.99.{number},<1.100")
    for number in range(5):
        publish(tmp_path, "aiobotocore", f"3.99.{number}", f"botocore==1.99.{number}")
    publish(tmp_path, "aiobotocore", "4.0", "botocore==1.99.19")
    publish(tmp_path, "s3fs", "2099.1", "aiobotocore>=2.19,<4")
    publish(tmp_path, "dvc-s3", "3.99", "s3fs>=2024.12", "aiobotocore>=2.5", "botocore")
    publish(tmp_path, "dvc", "3.99", 'dvc-s3>=3.2.1,<4; extra == "s3"')
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    publish(tmp_path, "treadle", "1", *(one for one in ours if re.search("boto|dvc|s3fs", one)))

    wheels = ["--no-index", "--find-links", tmp_path, tmp_path / "treadle-1-py3-none-any.whl"]
    chosen, output = resolve(sys.executable, tmp_path / "report.json", *wheels)
    assert (chosen["aiobotocore"], chosen["boto3"]) == ("3.99.4", "1.99.4")
    assert set(re.findall(r"aiobotocore-([\d.]+)-py3", output)) == {"3.99.4"}


@pytest.mark.soak
@pytest.mark.parametrize("target", [".", ".[graph]"])
def test_a_new_environments_own_pip_resolves_within_a_minute(tmp_path, target):
    """It needs the package index."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    chosen, _ = resolve(tmp_path / "venv/bin/python", tmp_path / "report.json", target)
    assert {"treadle", "boto3", "s3fs"} <= set(chosen)
    assert ("torch-geometric" in chosen) == (target != ".")
