"""A Monte Carlo ray tracer for an exported grey light field, in float64. It shares no code with optisim.

A ray starts anywhere in its display pixel and ends anywhere in its camera pixel. Cells are hard-edged squares.
"""

import numpy as np
from scipy import sparse
from scipy.stats import qmc


def traced_matrices(design, samples, seed=0, fill=1.0, leakage=0.0, shared_polarizers=False):
    """T for each layer, from `samples` rays between each source and each detector, whose pixels are `fill` wide."""
    side, depth_um = int(design["side"]), float(design["depth_um"])
    pitch_um, rng = float(design["width_um"]) / side, np.random.default_rng(seed)
    neuron_um = np.asarray(design["neuron_um"], np.float64)
    turns = np.pi / 2 * np.asarray(design["controls"], np.float64).reshape(-1, len(neuron_um))
    adding = turns if shared_polarizers else np.log(leakage + (1 - leakage) * np.sin(turns) ** 2 + 1e-30)
    centres_um = pitch_um * (np.indices((side, side)).reshape(2, -1) - (side - 1) / 2)
    steepest = np.tan(float(design["field_of_view_rad"]) / 2) ** 2
    # One low-discrepancy set, moved at random for each pair of rows and of columns, keeps every entry unbiased.
    moved, clear, passed = rng.random((2, 2, side**2)), 0, np.zeros((len(turns), side**2, side**2))
    depths, plane = np.unique(neuron_um[:, 2] / depth_um, return_inverse=True)
    for point in qmc.Sobol(4, seed=rng).random(samples):
        ends_um = centres_um + fill * pitch_um * ((point.reshape(2, 2, 1) + moved) % 1 - 0.5)
        in_y, in_x = (
            np.abs((start + depths[:, None] * (end - start))[plane] - at[:, None]) < pitch_um / 2
            for (start, end), at in zip(ends_um, (neuron_um[:, 1], neuron_um[:, 0]), strict=True)
        )
        slope_y, slope_x = ((ends_um[:, 1] - ends_um[:, 0]) / depth_um) ** 2
        tan_squared = slope_y[:, None] + slope_x
        light = (tan_squared <= steepest) / (1 + tan_squared) ** 2
        clear += light
        in_y, in_x = sparse.csr_array(in_y).T, sparse.csr_array(in_x)
        for total, values in zip(passed, adding, strict=True):
            summed = ((in_y * values).tocsr() @ in_x).toarray()
            total += light * (leakage + (1 - leakage) * np.sin(summed) ** 2 if shared_polarizers else np.exp(summed))
    brightest = clear.reshape((side,) * 4).sum(axis=(0, 2)).max()
    return passed.reshape(-1, *(side,) * 4).swapaxes(2, 3).reshape(passed.shape) / brightest


def predictions(design, matrices, images):
    """The classes that the exported electronics give behind these matrices."""
    shown = np.asarray(images, np.float64).reshape(len(images), -1)
    for i, matrix in enumerate(matrices):
        frames = (shown * design["input_gain"][i].ravel()) @ matrix * design["output_gain"][i].ravel()
        if i < len(matrices) - 1:
            mean, var, scale, bias = (design[f"relay_{i}_{name}"].ravel() for name in ("mean", "var", "scale", "bias"))
            shown = np.clip((frames - frames[:, ::-1] - mean) / np.sqrt(var + 1e-10) * scale + bias, 0, 1)
    classes = design["class_of_pixel"].ravel()
    return (frames @ np.eye(classes.max() + 1)[classes]).argmax(axis=1)
