"""How a run spends its captures."""

from typing import NamedTuple

import numpy as np

from optisim.errors import OptisimError
from optisim.hardware.camera import FRAMES_PER_CALL
from optisim.hardware.health import DARK_FRAMES
from optisim.hardware.surrogate import Surrogate
from optisim.learning.config import HardwareConfig

EXPOSURE_FRAMES = 8
REFERENCE_FRAMES, MOST_DRIFT_CHECKS = 3, 8
REUSE_CAPTURES = 128
VALIDATION_SHARE = 1 / 12
FEWEST_WARM_UP_ROUNDS = 2


class CapturePlan(NamedTuple):
    """The captures from one device. Training goes in rounds: those of the warm-up, and then one for each epoch.

    Attributes:
      total: the most frames before the final test.
      frames: the inputs at each setting of the controls.
      settings: the settings that each round tries, over all passes through the device.
      warm_up: the rounds that only probe.
      drift_checks: the epochs that start by repeating the reference capture.
      validation: the images of the closing validation.
    """

    total: int
    frames: int
    settings: list[int]
    warm_up: int
    drift_checks: set[int]
    validation: int


def capture_budget(config: HardwareConfig, surrogate: Surrogate, passes: int) -> int:
    """The frames that a run may take from a device that its model calls `passes` times, unless it lists them itself."""
    return config.captures or (REUSE_CAPTURES if config.surrogate_from else surrogate.captures * passes)


def validation_images(config: HardwareConfig, budget: int, passes: int) -> int:
    """The images of the closing validation."""
    return config.validation_frames or max(16, int(VALIDATION_SHARE * budget / passes))


def plan_captures(
    config: HardwareConfig, surrogate: Surrogate, passes: int, set_apart: int = 0, warm_up_share: float = 0.0
) -> CapturePlan:
    """Divide the budget, less the frames that are `set_apart` for registration or for later stages."""
    total, epochs, is_reused = capture_budget(config, surrogate, passes), config.epochs, bool(config.surrogate_from)
    share = warm_up_share or (0.5 if is_reused else surrogate.warm_up_share)
    warm_up = epochs if share == 1 else max(FEWEST_WARM_UP_ROUNDS, round(epochs * share / (1 - share)))
    checks = 0 if share == 1 else min(epochs, 2 if is_reused else MOST_DRIFT_CHECKS)
    validation = validation_images(config, total, passes)
    fixed = set_apart + DARK_FRAMES + EXPOSURE_FRAMES + REFERENCE_FRAMES * (1 + checks)
    fixed += passes * validation * (epochs if config.validation_frames else 1) + surrogate.own_captures * (
        not is_reused
    )

    if config.settings_per_epoch:
        settings = config.settings_per_epoch * passes * (warm_up + epochs)
        frames = config.frames_per_setting or int(np.clip((total - fixed) // settings, 2, FRAMES_PER_CALL))
        total = fixed + settings * frames if config.frames_per_setting else total
    else:
        frames = config.frames_per_setting or min(surrogate.frames_per_setting, max(2, (total - fixed) // 16))
        settings = (total - fixed) // frames
    if (needed := fixed + max(settings, 2 * passes) * frames) > total:
        raise OptisimError(f"these settings need {needed:,} captures or more, and may take {total:,}: raise captures")

    probing = warm_up if share == 1 else warm_up + epochs
    ends = np.ceil(settings * np.minimum(np.arange(warm_up + epochs + 1) / probing, 1)).astype(int)
    due = {int(np.ceil(epochs * (check + 1) / checks)) - 1 for check in range(checks)}
    return CapturePlan(total, frames, np.diff(ends).tolist(), warm_up, due, validation)
