"""`treadle doctor`."""

import sys
from pathlib import Path

from treadle_flows import diagnosis


def main() -> None:
    """Check the project, server, pools, workers, devices and remote, and say what to do."""
    findings = list(diagnosis.examine(Path.cwd()))
    for finding in findings:
        print(f"{finding.level:<8}{finding.subject:<13}{finding.text}")
    if any(finding.level == diagnosis.PROBLEM for finding in findings):
        sys.exit(1)
