# mypy: ignore-errors
"""Runs a module in a confined process: `python -m ninelives_confined APP MODULE ARGUMENT...`.

APP is also in NINELIVES_APP. As an argument it names the files that a Dask worker needs.
"""

import runpy
import sys

from ninelives_confinement import confine_process

# Also as `__mp_main__`: a warm start forks the interpreters of multiprocessing from its template.
confine_process()

if __name__ == "__main__":
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__")
