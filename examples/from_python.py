"""Fitting from Python, with posterior samples and a plot. The model and its simulated data are in first_fit.py.

python from_python.py
"""

from pathlib import Path

from bumps import fitters
from bumps.fitproblem import load_problem

import refl1d_ml

problem = load_problem(Path(__file__).with_name("first_fit.py"))

result = refl1d_ml.fit(problem, samples=20_000)
print(result)
result.plot().savefig("fit.png")

# The same through bumps' own call, and as a start for another fitter.
print("bumps:", fitters.fit(problem, method="ml").message)
problem.randomize()
refl1d_ml.seed(problem)
fitters.fit(problem, method="lm")
print("seeded Levenberg-Marquardt:", problem.chisq_str())
