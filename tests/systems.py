"""Ways into the five systems that several tests share."""

from optisim.learning.config import Config
from optisim.learning.model import trainer_for
from optisim.runs.building import build

FIVE = {
    name: Config.of_system(name) for name in ("metasurface", "lightfield", "microring", "nonnegative", "percolation")
}


def first_problem(config):
    network, data = build(config)
    return network.model.first_problem(trainer_for(network, data))
