"""The names at the top of `optisim`."""

from optisim import tasks
from optisim.data import load_dataset
from optisim.devices import join_processes, use_devices
from optisim.errors import OptisimError
from optisim.hardware.surrogate import Surrogate
from optisim.layers.optics import Imperfection, Optics
from optisim.learning.model import Model
from optisim.learning.trainer import Trained
from optisim.runs.run import Run, load_run
from optisim.runs.training import fit, train
from optisim.studies.hardware_check import check_hardware
from optisim.studies.report import write_report
from optisim.studies.sweeps import sweep
from optisim.studies.tolerances import tolerance
from optisim.systems.lightfield import LightFieldConfig
from optisim.systems.metasurface import MetasurfaceConfig
from optisim.systems.microring import MicroringConfig
from optisim.systems.microring.fitting import fit_ring
from optisim.systems.nonnegative import NonNegativeConfig
from optisim.systems.percolation import PercolationConfig

__all__ = [
    "Imperfection",
    "LightFieldConfig",
    "MetasurfaceConfig",
    "MicroringConfig",
    "Model",
    "NonNegativeConfig",
    "Optics",
    "OptisimError",
    "PercolationConfig",
    "Run",
    "Surrogate",
    "Trained",
    "check_hardware",
    "fit",
    "fit_ring",
    "join_processes",
    "load_dataset",
    "load_run",
    "sweep",
    "tasks",
    "tolerance",
    "train",
    "use_devices",
    "write_report",
]
