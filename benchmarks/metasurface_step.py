"""A full training step (forward, gradient, Adam) at 12,544 apertures and batch 50, beside its rivals."""

import argparse
from functools import partial

import numpy as np
from plain_steps import folded_fft
from rivals import add_chromatix, compare
from timing import Peer, report

import optisim
from optisim.physics.waves import Wave


def tables_of(layout):
    lag = np.fft.fftfreq(224, 1 / 224) * 10.0 + layout.source_um[0, 0] - layout.aperture_um[0, 0]
    outgoing = Wave(10.0, obliquity=1).table(layout.detector_um, layout.aperture_um)
    kernel = np.fft.fft2(Wave(10.0).at(lag, lag[:, None], 100.0))
    return {"outgoing": outgoing.reshape(10, 112, 112), "kernel": np.complex64(kernel)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", help="a Python that has TorchOptics; without it that peer is left out")
    add_chromatix(parser)
    args, others = parser.parse_args(), {}
    if args.torch_python:
        peer = Peer(args.torch_python, "peer_torchoptics.py")
        ways = "backwards, DIM", "backwards, ASM", "784 sources"
        others = {f"TorchOptics, {way}": partial(peer.ask, way) for way in ways}
    config = optisim.MetasurfaceConfig.preset("paper", logit_scale=40, batch_size=50)
    options = {"steps": 100, "tolerance": 1e-4, "chromatix_python": args.chromatix_python, "others": others}
    report(**compare(config, tables_of, {"folded FFT": folded_fft}, **options))


if __name__ == "__main__":
    main()
