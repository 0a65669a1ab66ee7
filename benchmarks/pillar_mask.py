"""The time and peak memory of `optisim export` for a GDS file of a million pillars, with its accuracy as written."""

import tempfile
from pathlib import Path

import numpy as np
from steps import measured_command
from timing import report

SIDE = 1008


def main():
    with tempfile.TemporaryDirectory() as folder:
        table, run, mask = (Path(folder, name) for name in ("synthetic.csv", "run", "mask.gds"))
        np.savetxt(table, np.linspace([1, 0], [9, 6.2], 64), delimiter=",", header="diameter_um,phase_rad")
        design = "--preset", "paper", "--apertures", SIDE**2, "--source-distance-um", 3000, "--atoms", table
        measured_command("train", "metasurface", *design, "--epochs", 1, "--no-pictures", "--out", run)
        wall, peak = measured_command("export", run, "--to", mask)
        report(pillars=SIDE**2, export_seconds=wall, peak_gb=peak, file_mb=round(mask.stat().st_size / 1e6))


if __name__ == "__main__":
    main()
