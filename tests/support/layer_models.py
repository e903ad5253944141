"""One experiment for each of refl1d's layer and magnetism types, with wide ranges."""

import numpy as np
from model_catalog import make_polarized_probe, make_q_probe
from refl1d import names as r
from refl1d.sample.cheby import ChebyVF, FreeformCheby
from refl1d.sample.magnetism import FreeMagnetismInterface

LAYER_MODELS = {}


def register_model(build):
    LAYER_MODELS[build.__name__.removeprefix("make_")] = build
    return build


def simulate_problem(experiments):
    problem = r.FitProblem(experiments)
    np.random.seed(0)
    problem.simulate_data(3)
    problem.model_update()
    return problem


def set_ranges(parameters, low, high):
    for parameter in parameters:
        parameter.range(low, high)


def make_solvent_experiment(layer, solvent):
    sample = r.SLD("Si", rho=2.07)(0, 3) | r.SLD("oxide", rho=3.5)(20, 5) | layer | solvent
    sample[1].thickness.range(10, 40)
    solvent.rho.range(5.8, 6.4)
    layer.thickness.range(0.8 * layer.thickness.value, 1.2 * layer.thickness.value)
    return r.Experiment(sample=sample, probe=make_q_probe(back_reflectivity=True), dz=2)


def make_magnetic_experiment(layer, magnetism, cap_magnetism=None, is_canted=False):
    layer.magnetism = magnetism
    sample = r.SLD("Si", rho=2.07)(0, 3) | layer | r.SLD("cap", rho=3)(40, 4, cap_magnetism) | r.air
    layer.thickness.range(20, 200)
    sample["cap"].thickness.range(5, 60)
    return r.Experiment(sample=sample, probe=make_polarized_probe((1, is_canted, is_canted, 1)), dz=2)


def make_film():
    return r.SLD("film", rho=6, irho=0.02)(101, 6)


def make_transition():
    layer = r.FreeInterface(101, below=r.SLD("a", rho=7), above=r.SLD("b", rho=3), dz=[1, 2, 1], dp=[1, 1, 2])
    set_ranges(layer.dp[1:], 0, 3)
    return layer


def make_magnetic_spline(**options):
    magnetism = r.FreeMagnetism(z=[0.2, 0.5, 0.8], rhoM=[1, 2, 0.5], **options)
    set_ranges(magnetism.rhoM, 0, 3)
    set_ranges(magnetism.z[1:2], 0, 1)
    set_ranges(magnetism.thetaM[1:], 150, 300)
    return magnetism


def make_dead_magnetism(**options):
    magnetism = r.Magnetism(rhoM=1.5, dead_below=10, dead_above=15, **options)
    set_ranges([magnetism.dead_below, magnetism.dead_above], 0, 30)
    magnetism.rhoM.range(0, 3)
    return magnetism


@register_model
def make_free_layer():
    solvent, knots = r.SLD("D2O", rho=6.3), {"z": [0.2, 0.5, 0.8], "rho": [1, 4, 3], "irho": [0.01, 0.1, 0]}
    layer = r.FreeLayer(below=r.SLD("a", rho=3), above=solvent, thickness=201, **knots)
    set_ranges(layer.rho, 0, 6)
    set_ranges(layer.z, 0, 1)
    layer.irho[1].range(0, 0.2)
    return make_solvent_experiment(layer, solvent)


@register_model
def make_free_interface():
    solvent = r.SLD("D2O", rho=6.3)
    layer = r.FreeInterface(301, below=r.SLD("polymer", rho=1.4), above=solvent, dz=[1] * 4, dp=[1] * 4)
    set_ranges([*layer.dz[1:], *layer.dp[1:]], 0, 2)
    return make_solvent_experiment(layer, solvent)


@register_model
def make_brush():
    solvent, shape = r.SLD("D2O", rho=6.3), {"base_vf": 70, "base": 50, "length": 120, "power": 2, "sigma": 8.3}
    layer = r.PolymerBrush(301, polymer=r.SLD("PS", rho=1.4), solvent=solvent, **shape)
    for name in shape:
        getattr(layer, name).pmp(50)
    return make_solvent_experiment(layer, solvent)


@register_model
def make_mushroom():
    solvent = r.SLD("D2O", rho=6.3)
    layer = r.PolymerMushroom(201, polymer=r.SLD("PS", rho=1.4), solvent=solvent, delta=0.1, vf=0.5, sigma=5.1)
    layer.delta.range(-0.3, 1)
    layer.vf.range(0.1, 0.8)
    layer.sigma.range(2, 8)
    return make_solvent_experiment(layer, solvent)


def make_tethered_experiment(ranges, **shape):
    solvent, shape = r.SLD("D2O", rho=6.3), {"chi": 0.2, "h_dry": 30, "l_lat": 8, "mn": 4000, "m_lat": 100, **shape}
    layer = r.EndTetheredPolymer(251, polymer=r.SLD("PS", rho=1.4), solvent=solvent, **shape)
    for name, limits in ranges.items():
        getattr(layer, name).range(*limits)
    return make_solvent_experiment(layer, solvent)


@register_model
def make_tethered():
    return make_tethered_experiment({"chi": (0, 0.5), "h_dry": (20, 50), "l_lat": (6, 10)})


@register_model
def make_tethered_with_a_fixed_shape():
    return make_tethered_experiment({})


@register_model
def make_tethered_in_poor_solvent():
    return make_tethered_experiment({"chi": (0.5, 1.3), "chi_s": (-0.2, 0.6), "h_dry": (10, 80), "mn": (2000, 6000)})


@register_model
def make_tethered_with_free_chains():
    ranges = {"chi": (0, 0.4), "chi_s": (0, 0.4), "pdi": (1.02, 1.3), "phi_b": (0, 0.2), "m_lat": (150, 250)}
    return make_tethered_experiment(ranges, pdi=1.1, m_lat=200)


@register_model
def make_volume_profile(convert=lambda value: value):
    def decay(z, fraction, length):
        return fraction * np.exp(-z / convert(length))

    solvent = r.SLD("D2O", rho=6.3)
    layer = r.VolumeProfile(201, material=r.SLD("PS", rho=1.4), solvent=solvent, profile=decay, fraction=0.5, length=30)
    layer.fraction.range(0.1, 0.9)
    layer.length.range(10, 60)
    return make_solvent_experiment(layer, solvent)


@register_model
def make_chebyshev_fraction():
    solvent = r.SLD("D2O", rho=6.3)
    layer = ChebyVF(151, material=r.SLD("PS", rho=1.4), solvent=solvent, vf=[0.6, 0.4, 0.2])
    set_ranges(layer.vf, 0.1, 0.7)
    return make_solvent_experiment(layer, solvent)


@register_model
def make_chebyshev_layer():
    layer = FreeformCheby(151, rho=[2, 4, 5], irho=[0.01, 0.02, 0.01])
    set_ranges(layer.rho, 1, 6)
    return make_solvent_experiment(layer, r.SLD("D2O", rho=6.3))


@register_model
def make_functional_layers(convert=lambda value: value):
    magnetism = r.FunctionalMagnetism(profile=lambda z, peak: convert(peak) * np.exp(-z / 80), peak=2)
    layer = r.FunctionalProfile(
        101, profile=lambda z, period: 4 + np.sin(z / convert(period)), period=20, magnetism=magnetism
    )
    sample = r.SLD("Si", rho=2.07)(0, 3) | layer | layer.end(30, 5, magnetism=magnetism.end) | r.air
    r.set_magnetism_anchors(sample)
    layer.thickness.range(50, 200)
    layer.period.range(10, 40)
    magnetism.peak.range(0, 3)
    return r.Experiment(sample=sample, probe=make_polarized_probe((1, 0, 0, 1)), dz=2)


@register_model
def make_rendered_volume_profile():
    return make_volume_profile(float)  # which the tape cannot trace


@register_model
def make_rendered_functional_layers():
    return make_functional_layers(float)


@register_model
def make_functional_twist():
    magnetism = r.FunctionalMagnetism(profile=lambda z, pitch: (1 + z / 200, 260 - pitch * z), pitch=0.2, tol=0)
    magnetism.pitch.range(0.05, 0.5)
    return make_magnetic_experiment(make_film(), magnetism, is_canted=True)


@register_model
def make_repeat_count():
    period = r.SLD("Ni", rho=9.4)(40, 4) | r.SLD("Ti", rho=-1.9, irho=0.1)(30, 5)
    period[0].thickness.range(30, 50)
    sample = r.SLD("Si", rho=2.07)(0, 3) | period * 4 | r.SLD("cap", rho=4)(20, 2) | r.air
    sample[1].repeat.range(0, 6)
    sample[1].interface.range(1, 9)
    return r.Experiment(sample=sample, probe=make_q_probe())


@register_model
def make_thick_dead_layers():
    return make_magnetic_experiment(make_film(), make_dead_magnetism())


@register_model
def make_adjacent_dead_layers():
    return make_magnetic_experiment(make_film(), make_dead_magnetism(), make_dead_magnetism(thetaM=90))


@register_model
def make_canted_dead_layers():
    magnetisms = make_dead_magnetism(thetaM=200), r.Magnetism(rhoM=1, thetaM=250)
    return make_magnetic_experiment(make_film(), *magnetisms, is_canted=True)


@register_model
def make_dead_layers_across_slabs():
    return make_magnetic_experiment(make_film(), make_dead_magnetism(extent=2))


@register_model
def make_magnetic_roughness():
    magnetism = r.Magnetism(rhoM=1.5, interface_below=8, interface_above=3)
    set_ranges([magnetism.interface_below, magnetism.interface_above], 1, 12)
    return make_magnetic_experiment(make_film(), magnetism, r.Magnetism(rhoM=0.5))


@register_model
def make_magnetism_stack():
    magnetism = r.MagnetismStack(weight=[1.0, 2.0, 1.0], rhoM=[1, 2, 0.5], extent=2)
    set_ranges([*magnetism.weight[1:], *magnetism.rhoM], 0.2, 3)
    return make_magnetic_experiment(make_film(), magnetism)


@register_model
def make_magnetic_slab():
    layer = r.MagneticSlab(make_film(), rhoM=2, dead_above=5)
    layer.rhoM.range(0, 3)
    layer.stack[0].thickness.range(50, 200)
    sample = r.SLD("Si", rho=2.07)(0, 3) | layer | r.air
    return r.Experiment(sample=sample, probe=make_polarized_probe((1, 0, 0, 1)))


@register_model
def make_twist():
    magnetism = r.MagnetismTwist(rhoM=(1.5, 1), thetaM=(270, 200), dead_below=3.3)
    set_ranges(magnetism.thetaM, 120, 300)
    set_ranges(magnetism.rhoM, 0.5, 3)
    return make_magnetic_experiment(make_film(), magnetism, is_canted=True)


@register_model
def make_twist_in_a_tilted_field():
    experiment = make_twist()
    experiment.probe.Aguide.value, experiment.probe.H.value = 250, 0.2
    experiment.sample[1].material.irho.range(0, 0.1)
    return experiment


@register_model
def make_free_magnetism():
    return make_magnetic_experiment(make_film(), make_magnetic_spline(thetaM=[270, 240, 200]), is_canted=True)


@register_model
def make_free_magnetism_on_free_layer():
    return make_magnetic_experiment(make_transition(), make_magnetic_spline())


@register_model
def make_dead_layers_on_free_layer():
    return make_magnetic_experiment(make_transition(), make_dead_magnetism())


@register_model
def make_magnetic_interface():
    magnetism = FreeMagnetismInterface(dz=[1, 1], drhoM=[0.3, 0.6], mbelow=2, mabove=0.5, tbelow=270, tabove=200)
    set_ranges([*magnetism.dz[1:], *magnetism.drhoM[1:]], 0.1, 1)
    return make_magnetic_experiment(make_film(), magnetism, is_canted=True)
