"""Written by refl1d-ml fit. Lengths are in Å, and SLDs in 1e-6/Å².

To fit it again: refl1d model.py --fit=ml --batch --export=results
"""

from refl1d.names import SLD, Experiment, FitProblem, Parameter, Stack

from refl1d_ml import load, with_q_offset


def free(name, value, low, high):
    return Parameter(value, name=name).range(low, high)


# From the substrate up. `interface` is the roughness of the upper side.
substrate = SLD('Si', rho=2.0737)(interface=free('substrate roughness', 3.35776, 0.2, 15))
layer1 = SLD('layer 1', rho=free('layer 1 rho', 4.92008, -3, 10))(
    thickness=free('layer 1 thickness', 100.256, 6.2, 400),
    interface=free('layer 1 roughness', 3.28983, 0.2, 50),
)
layers = [layer1]
ambient = SLD('air', rho=0)
q_offset = free('q_offset', -0.000568533, -0.001, 0.001)
experiments = []

probe = load('data/curve.dat')
probe = with_q_offset(probe)
probe.q_offset = q_offset
probe.intensity = free('intensity', 0.989092, 0.6, 4)
probe.background = free('background', -2.22823e-07, -1.3e-05, 1.9e-05)
experiments.append(Experiment(sample=Stack([substrate, *layers, ambient]), probe=probe, name=probe.name))

# A layer's roughness on either side is at most half its thickness.
constraints = []
for below, layer in zip([substrate, *layers], layers):
    constraints += [below.interface <= layer.thickness / 2, layer.interface <= layer.thickness / 2]
problem = FitProblem(experiments, constraints=constraints)
