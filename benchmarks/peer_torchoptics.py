"""A training step of the paper's metasurface in TorchOptics, in single precision. Run by metasurface_step.py."""

import torch
import torchoptics
from timing import seconds, serve
from torchoptics import Field

torchoptics.set_default_dtype(torch.float32)
torchoptics.set_default_spacing(10.0)
torchoptics.set_default_wavelength(10.0)
SIDE, H_IN, H_OUT = 112, 100.0, 1300.0

images, labels = torch.rand(50, 784), torch.randint(10, (50,))
phase = torch.nn.Parameter(2 * torch.pi * torch.rand(SIDE, SIDE))
optimiser = torch.optim.Adam([phase], 0.1)
sources = torch.arange(SIDE**2).reshape(SIDE, SIDE)[2::4, 2::4].ravel()
detectors = torch.randperm(SIDE**2)[:10]


def at_surface(points, distance):
    """The points' fields on the surface. They do not depend on the phases, so they are not timed."""
    data = torch.nn.functional.one_hot(points, SIDE**2).reshape(-1, SIDE, SIDE).to(torch.complex64)
    return Field(data).propagate_to_z(distance, propagation_method="DIM").data


def timer(fields, distance, read, transposed, method, steps):
    def step():
        options = {"asm_pad": SIDE // 2} if method == "ASM" else {}
        field = Field(fields * torch.exp(1j * phase)).propagate_to_z(distance, propagation_method=method, **options)
        transfer = field.data.reshape(len(fields), -1)[:, read].abs() ** 2
        intensity = images @ (transfer.T if transposed else transfer)
        loss = torch.nn.functional.cross_entropy(40 * intensity / intensity.amax(1, keepdim=True), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    return lambda: seconds(lambda: [step() for _ in range(steps)]) / steps


backwards, forwards = at_surface(detectors, H_OUT), at_surface(sources, H_IN)
serve(
    {
        "backwards, DIM": timer(backwards, H_IN, sources, True, "DIM", 20),
        "backwards, ASM": timer(backwards, H_IN, sources, True, "ASM", 20),
        "784 sources": timer(forwards, H_OUT, detectors, False, "DIM", 1),
    }
)
