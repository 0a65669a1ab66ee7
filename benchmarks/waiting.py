"""Wall seconds of help, of each `quick` run without and with compiled programs, and of `tolerance`."""

import os
import sys
import tempfile
from pathlib import Path

from steps import measured_command
from timing import report

SYSTEMS = ("metasurface", "lightfield", "microring", "nonnegative", "percolation")


def main():
    found = {"help": measured_command("--help")[0]}
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"XDG_CACHE_HOME": folder, "HOME": folder}  # so that the cache starts empty
        for system in sys.argv[1:] or SYSTEMS:
            found[system] = {
                turn: measured_command("train", system, "--out", Path(folder, system, turn))[0]
                for turn in ("first", "second")
            }
            found[system]["tolerance"] = measured_command("tolerance", Path(folder, system, "first"))[0]
    report(seconds=found)


if __name__ == "__main__":
    main()
