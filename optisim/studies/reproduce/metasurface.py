"""The incoherent metasurface paper (Sandia National Laboratories, 2022)."""

from optisim.data import load_dataset
from optisim.runs.training import fit
from optisim.studies.reproduce.linear import LinearClassifier
from optisim.studies.reproduce.study import Study, outcome, percent
from optisim.systems.metasurface import MetasurfaceConfig

DATA = ("mnist", "fashion-mnist")
PARTS = ("quick", "paper", "paper-differential", "best", "frozen", "linear")
WHOLE = "test_whole_pixel_accuracy"
# preset, data set, our target, the paper's figure
ROWS = [
    ("paper", "mnist", "≥ 92.0%", "about 92%"),
    ("paper-differential", "mnist", "≥ 94.0%", "about 94%"),
    ("best", "mnist", "≥ 97.0%", ""),
    ("paper", "fashion-mnist", "≥ 83.5%", "about 84%"),
    ("paper-differential", "fashion-mnist", "≥ 85.0%", "85.24% at 3,136 apertures"),
    ("best", "fashion-mnist", "≥ 86.5%", ""),
]


def reproduce(study: Study) -> None:
    """Train the metasurface presets, and compare them with random optics and a digital linear classifier."""
    if study.wants("quick"):
        run = study.train("quick", MetasurfaceConfig.preset("quick"), "mnist-sample")
        study.report("quick", "mnist-sample", outcome(run), target="≥ 85%")
    for preset, data, target, paper in ROWS:
        if study.wants(preset, data):
            run = study.train(preset, MetasurfaceConfig.preset(preset), data)
            study.report(preset, data, outcome(run), target=target, paper=paper)
            whole = run.metrics.get(WHOLE) or run.evaluate()[WHOLE]
            study.report(f"{preset}, tested with whole pixels", data, percent(whole))
    if study.wants("frozen", "mnist"):
        run = study.train("paper-differential", MetasurfaceConfig.preset("paper-differential"), "mnist")
        study.report_random_optics(run, "mnist")
    for data, paper in zip(DATA, ("about 92%", "about 84%"), strict=True):
        if study.wants("linear", data):
            model = LinearClassifier(len(load_dataset(study.sources[data]).spec.class_names))
            settings = {"epochs": 20, "batch_size": 200, "learning_rate": 0.005, "pictures": False, **study.overrides}
            run = fit(model, study.sources[data], out=study.folder / f"linear-{data}", resume=True, **settings)
            study.report("digital linear classifier", data, outcome(run), paper=paper)
