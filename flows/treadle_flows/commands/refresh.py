"""`treadle refresh`."""

from treadle_tasks import project


def main() -> None:
    """Pin an S3 source at its present contents, and update the stages' dependencies.

    `treadle run` and deployed runs do this by themselves; `dvc repro` does not.
    """
    print("\n".join(project.refresh()) or "Nothing has changed.")
