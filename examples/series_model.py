"""One film on silicon, for `refl1d-ml batch`, which gives each file's path as the argument. See fit_a_series.py."""

import sys

from refl1d.names import SLD, Experiment, FitProblem, air

import refl1d_ml

sample = SLD("Si", rho=2.07)(0, 3) | SLD("film", rho=4)(300, 5) | air
sample["film"].thickness.range(100, 800)
sample["film"].interface.range(1, 20)
sample["film"].material.rho.range(2.5, 7)

probe = refl1d_ml.load(sys.argv[1])
probe.intensity.range(0.8, 1.2)
problem = FitProblem(Experiment(sample=sample, probe=probe))
