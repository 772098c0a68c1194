"""The process of a deployed run: Prefect's own engine, started with less garbage collection."""

import runpy

from treadle_tasks import garbage

if __name__ == "__main__":
    garbage.collect_rarely()
    runpy.run_module("prefect.engine", run_name="__main__", alter_sys=True)
