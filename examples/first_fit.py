"""An ordinary refl1d script: three layers by neutrons, with wide ranges and a poor start. The data are simulated.

refl1d first_fit.py --fit=ml --batch --export=out
"""

import numpy as np
from refl1d.names import SLD, Experiment, FitProblem, QProbe, air

silicon, oxide = SLD("Si", rho=2.07), SLD("oxide", rho=3.47)
titanium, nickel, polymer = SLD("Ti", rho=-1.9), SLD("Ni", rho=9.1), SLD("polymer", rho=1.4)
sample = silicon(0, 3) | oxide(15, 3) | titanium(85, 6) | nickel(320, 8) | polymer(140, 12) | air

# For a measurement, use probe = load4("curve.dat") instead of these four lines.
Q = np.geomspace(0.008, 0.2, 180)
R = Experiment(sample=sample, probe=QProbe(Q, 0.012 * Q, background=3e-7)).reflectivity()[1]
dR = R * np.sqrt(0.02**2 + 3e-8 / R)
probe = QProbe(Q, 0.012 * Q, R=np.random.default_rng(1).normal(R, dR), dR=dR, background=3e-7, name="simulated")

probe.intensity.range(0.8, 1.2)
for layer, (low, high) in zip(sample[2:-1], [(-2.5, 1), (7, 10), (0, 6)], strict=True):
    layer.thickness.range(20, 600).value = 500
    layer.material.rho.range(low, high).value = (low + high) / 2
    layer.interface.range(1, 20).value = 2

problem = FitProblem(Experiment(sample=sample, probe=probe))
