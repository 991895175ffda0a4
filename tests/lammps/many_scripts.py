"""Run the scripts that the arguments name in LAMMPS's library, with one start of JAX for all.

Each one's messages go to NAME.out, which ends in "finished" or "stopped".
"""

import contextlib
import logging
import sys
from pathlib import Path

if __name__ == "__main__":
    from lammps import lammps, mliap

    logging.basicConfig()  # So that jaxops makes no handler of a redirected stream.
    for name in sys.argv[1:]:
        with (
            Path(f"{name}.out").open("w") as output,
            contextlib.redirect_stderr(output),
            contextlib.closing(lammps(cmdargs=["-screen", "none"])) as instance,
        ):
            mliap.activate_mliappy(instance)
            try:
                instance.file(f"{name}.in")
            except Exception as error:
                output.write(f"{error}\nstopped")
            else:
                output.write("finished")
