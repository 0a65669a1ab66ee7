"""A differentiable simulator for neural networks that compute with incoherent light."""

from optisim.data import load_dataset
from optisim.devices import join_processes, use_devices
from optisim.errors import OptisimError
from optisim.experiments.lightfield import LightFieldConfig
from optisim.experiments.metasurface import MetasurfaceConfig
from optisim.experiments.microring import MicroringConfig
from optisim.experiments.nonnegative import NonNegativeConfig
from optisim.experiments.percolation import PercolationConfig
from optisim.reporting import write_report
from optisim.run import Run, load_run
from optisim.sweeps import sweep
from optisim.tolerances import tolerance
from optisim.training import train

__all__ = [
    "LightFieldConfig",
    "MetasurfaceConfig",
    "MicroringConfig",
    "NonNegativeConfig",
    "OptisimError",
    "PercolationConfig",
    "Run",
    "join_processes",
    "load_dataset",
    "load_run",
    "sweep",
    "tolerance",
    "train",
    "use_devices",
    "write_report",
]
