"""Black-box hardware: the protocol, the record of its captures, and simulated rigs that implement it."""

from optisim.hardware.protocol import Hardware

__all__ = ["Hardware"]
