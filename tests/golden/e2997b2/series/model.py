"""One film on silicon, for the data file in sys.argv[1]."""

import sys

from refl1d.names import SLD, Experiment, FitProblem, air

import refl1d_ml

sample = SLD("Si", rho=2.07)(0, 3) | SLD("film", rho=5)(100, 4) | air
sample["film"].thickness.range(50, 200)
sample["film"].material.rho.range(3, 7)
problem = FitProblem(Experiment(sample=sample, probe=refl1d_ml.load(sys.argv[1])))
