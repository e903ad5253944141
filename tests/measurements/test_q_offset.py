import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from bumps.fitters import load_session
from bumps.serialize import deserialize, serialize
from refl1d.names import (
    SLD,
    Experiment,
    FitProblem,
    Magnetism,
    NeutronProbe,
    PolarizedNeutronProbe,
    PolarizedQProbe,
    ProbeSet,
    QProbe,
    XrayProbe,
    air,
)
from refl1d.probe.probe import OversampledRegion
from refl1d.probe.resolution import QL2T

from refl1d_ml import InputError, with_q_offset
from refl1d_ml.measurements.single_state import SingleStateProbe

Q = np.linspace(0.01, 0.12, 40)
DATA = (1e-9 / Q**4, 1e-10 / Q**4)
SHIFT = 6e-4


def create_q_probe(q, **options):
    return QProbe(q, 0.02 * Q, R=DATA[0], dR=DATA[1], name="film", **options)


def create_angle_probe(q, probe_class=NeutronProbe):
    return probe_class(T=QL2T(q, 4.0), L=4.0, dQo=0.02 * Q, data=DATA, name="film")


PROBE_FACTORIES = {
    "q": create_q_probe,
    "back": lambda q: create_q_probe(q, back_reflectivity=True),
    "oversampled": lambda q: create_q_probe(q, oversampling=5),
    "neutron": create_angle_probe,
    "xray": lambda q: create_angle_probe(q, XrayProbe),
    "set": lambda q: ProbeSet([create_angle_probe(q), create_angle_probe(q + 0.05)]),
    "polarized": lambda q: PolarizedNeutronProbe([create_angle_probe(q), None, None, create_angle_probe(q + 0.001)]),
    "polarized q": lambda q: PolarizedQProbe([create_q_probe(q), None, None, create_q_probe(q + 0.001)]),
    "single state": lambda q: SingleStateProbe([None, None, None, create_q_probe(q)], name="film"),
    "polarized with regions": lambda q: PolarizedNeutronProbe(
        [create_angle_probe(q), None, None, None], oversampled_regions=[OversampledRegion(q[0] - 1e-3, q[9] + 1e-3, 50)]
    ),
}
COPY_FUNCTIONS = {
    "itself": lambda problem: problem,
    "deepcopy": copy.deepcopy,
    "pickle": lambda problem: pickle.loads(pickle.dumps(problem)),
    "json": lambda problem: deserialize(json.loads(json.dumps(serialize(problem)))),
}


def create_problem(probe):
    magnetism = Magnetism(rhoM=1) if probe.polarized else None
    sample = SLD("Si", rho=2.07)(0, 3) | SLD("film", rho=6)(400, 5, magnetism=magnetism) | air
    return FitProblem(Experiment(sample=sample, probe=probe))


@pytest.mark.parametrize("duplicate", COPY_FUNCTIONS.values(), ids=COPY_FUNCTIONS)
@pytest.mark.parametrize("create_probe", PROBE_FACTORIES.values(), ids=PROBE_FACTORIES)
def test_offset_equals_a_probe_at_the_shifted_q(create_probe, duplicate):
    original = create_probe(Q)
    problem = create_problem(with_q_offset(original))
    problem.setp([-2e-4])
    problem = duplicate(problem)
    assert problem.labels() == ["q_offset film"]
    assert problem.bounds().tolist() == [[-1e-3], [1e-3]]
    problem.setp([SHIFT])
    probe, expected = next(iter(problem.models)).probe, create_probe(Q + SHIFT)
    assert probe.q_offset.value == SHIFT
    assert isinstance(probe, type(expected))
    for name in "Q", "calc_Q", "dQ":
        np.testing.assert_allclose(getattr(probe, name), getattr(expected, name), rtol=1e-10)
    np.testing.assert_allclose(problem.residuals(), create_problem(expected).residuals(), rtol=1e-7)
    np.testing.assert_array_equal(original.Q, create_probe(Q).Q)


def test_later_oversampling_is_shifted_once():
    probe = with_q_offset(create_q_probe(Q))
    probe.q_offset.value = SHIFT
    probe.oversample(5)
    np.testing.assert_allclose(probe.calc_Q, create_q_probe(Q + SHIFT, oversampling=5).calc_Q)


def test_probes_can_share_an_offset():
    first, second = with_q_offset(create_q_probe(Q)), with_q_offset(PROBE_FACTORIES["set"](Q))
    second.q_offset = first.q_offset
    assert all(component.q_offset is first.q_offset for component in with_q_offset(second).probes)


def test_invalid_arguments_are_refused():
    with pytest.raises(InputError, match="got str"):
        with_q_offset("curve.dat")
    with pytest.raises(InputError, match="between 0 and 1"):
        with_q_offset(create_q_probe(Q), limit=0)


SCRIPT = """
import numpy as np, refl1d_ml
from refl1d.names import *
sample = SLD("Si", rho=2.07)(0, 3) | SLD("film", rho=6)(400, 5) | air
q = np.linspace(0.01, 0.12, 100)
R = Experiment(sample=sample, probe=QProbe(q + 3e-4, 0.01 * q)).reflectivity()[1]
probe = refl1d_ml.with_q_offset(QProbe(q, 0.01 * q, R=R, dR=0.1 * R))
problem = FitProblem(refl1d_ml.LogExperiment(sample=sample, probe=probe))
"""


@pytest.mark.slow
def test_refl1d_fits_exports_and_reopens_an_offset_in_log_r(tmp_path):
    (tmp_path / "model.py").write_text(SCRIPT)
    options = ["--fit=amoeba", "--batch", "--parallel=1", "--export=out", "--session=session.h5"]
    subprocess.run([sys.executable, "-m", "refl1d", "model.py", *options], cwd=tmp_path, check=True)
    assert np.loadtxt(next(tmp_path.glob("out/*-refl.dat")))[0, 0] == pytest.approx(0.0103, abs=1e-7)
    state = load_session(str(tmp_path / "session.h5"))
    exported = deserialize(json.loads(next(tmp_path.glob("out/*-expt.json")).read_text()))
    for model in exported, next(iter(state.problem.fitProblem.models)):
        assert model.log_residuals
        assert model.nllf() < 1e-3
        assert model.probe.q_offset.value == pytest.approx(3e-4, abs=1e-7)
