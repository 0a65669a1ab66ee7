"""Black-box hardware: the protocol, drivers, the record of captures, and what surrogates and simulated rigs share."""

from optisim.hardware.protocol import Hardware
from optisim.hardware.record import read_capture
from optisim.hardware.slmsuite_driver import SlmsuiteDriver

__all__ = ["Hardware", "SlmsuiteDriver", "read_capture"]
