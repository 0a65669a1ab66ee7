"""Metasurfaces between an image and its detectors."""

from optisim.systems.metasurface.config import MetasurfaceConfig
from optisim.systems.metasurface.optics import MetasurfaceOptics

__all__ = ["MetasurfaceConfig", "MetasurfaceOptics"]
