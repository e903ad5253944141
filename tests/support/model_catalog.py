"""Small problems with simulated data, one for each kind of model that users write."""

import numpy as np
from bumps import pmath
from refl1d import names as r
from refl1d.sample.flayer import FunctionalProfile

import refl1d_ml

MODEL_CATALOG = {}
Q = np.geomspace(0.008, 0.2, 90)


def register_model(kind):
    """`kind` is "exact" or "approximate" on the kernel, or "reference" for refl1d's evaluator."""

    def add_model(build):
        MODEL_CATALOG[build.__name__.removeprefix("build_")] = (build, kind)
        return build

    return add_model


def simulate_problem(name, seed=1):
    """The problem at its true values, with 3% noise."""
    problem = MODEL_CATALOG[name][0]()
    problem = problem if isinstance(problem, r.FitProblem) else r.FitProblem(problem)
    np.random.seed(seed)
    for model in problem.models:
        theory = model.reflectivity()
        if isinstance(model.probe, r.ProbeSet):
            for component, part in model.probe.parts(theory):
                component.simulate_data(part, noise=3)
            model.probe.R, model.probe.dR = (
                np.hstack([getattr(p, n) for p in model.probe.probes]) for n in ("R", "dR")
            )
        else:
            model.probe.simulate_data(theory, noise=3)
    problem.model_update()
    problem.model_reset()
    return problem


def make_q_probe(q=Q, **options):
    return r.QProbe(q, 0.02 * np.abs(q), **{"background": 1e-7, "name": "curve", **options})


def make_angle_probe(kind=r.NeutronProbe, wavelength=4.75, q=Q, **options):
    return kind(
        T=np.degrees(np.arcsin(q * wavelength / 4 / np.pi)), dT=0.02, L=wavelength, dL=0.01 * wavelength, **options
    )


def make_polarized_probe(is_present=(1, 1, 1, 1), is_back_reflection=False, **options):
    cross_sections = [
        make_angle_probe(q=Q[index::2], background=1e-7, back_reflectivity=is_back_reflection) if p else None
        for index, p in enumerate(is_present)
    ]
    return r.PolarizedNeutronProbe(cross_sections, **options)


def make_film_stack(magnetism=None, cap=None):
    sample = (
        r.SLD("Si", rho=2.07)(0, 3)
        | r.SLD("film", rho=6, irho=0.02)(150, 6, magnetism)
        | r.SLD("cap", rho=3)(40, 4, cap)
        | r.air
    )
    sample["film"].thickness.range(50, 400)
    sample["film"].material.rho.range(4, 8)
    sample["film"].interface.range(1, 12)
    sample["cap"].thickness.range(20, 80)
    return sample


def make_magnetism(theta=270, **options):
    magnetism = r.Magnetism(rhoM=1.5, thetaM=theta, **options)
    magnetism.rhoM.range(0, 3)
    if theta % 180 != 90:
        magnetism.thetaM.range(150, 270)
    return magnetism


@register_model("exact")
def build_film():
    probe = make_q_probe()
    probe.intensity.range(0.8, 1.2)
    probe.background.range(0, 1e-6)
    sample = make_film_stack()
    sample["film"].material.irho.range(0, 0.1)
    return r.Experiment(sample=sample, probe=probe)


@register_model("exact")
def build_unsorted_without_smearing():
    return r.Experiment(sample=make_film_stack(), probe=r.QProbe(np.random.default_rng(0).permutation(Q), 0 * Q))


@register_model("exact")
def build_uniform_resolution():
    return r.Experiment(sample=make_film_stack(), probe=make_q_probe(resolution="uniform"))


@register_model("exact")
def build_oversampled():
    probe = make_q_probe()
    probe.oversample(5)
    return r.Experiment(sample=make_film_stack(), probe=probe)


@register_model("exact")
def build_densely_sampled():
    return r.Experiment(sample=make_film_stack(), probe=make_q_probe(np.linspace(0.01, 0.2, 2500)))


@register_model("exact")
def build_back_reflection():
    probe, sample = make_q_probe(back_reflectivity=True, back_absorption=0.8), make_film_stack()
    probe.back_absorption.range(0.5, 1)
    sample[0].material.rho.range(1.5, 2.5)
    return r.Experiment(sample=sample, probe=probe)


@register_model("exact")
def build_materials():
    nickel, iron = r.Material("Ni", density=8.5), r.Material("Fe", fitby="relative_density")
    blend, alloy = r.Mixture.byvolume("Al", "Ti", 30, "Cr", 20), r.Mixture.bymass("Cu", "Ag", 40)
    nickel.density.range(7, 9)
    iron.relative_density.range(0.8, 1.1)
    for fraction in (*blend.fraction, *alloy.fraction):
        fraction.range(10, 70)
    sample = r.silicon(0, 3) | nickel(80, 4) | iron(40, 3) | blend(60, 5) | alloy(30, 3) | r.air
    sample[1].thickness.range(40, 120)
    return r.Experiment(sample=sample, probe=make_angle_probe(r.XrayProbe, 1.54, 2 * Q))


@register_model("exact")
def build_repeats():
    period = r.SLD("Ni", rho=9.4)(40, 4) | r.SLD("Ti", rho=-1.9)(30, 5)
    period[0].thickness.range(25, 60)
    period[1].thickness.range(20, 50)
    sample = r.SLD("Si", rho=2.07)(0, 3) | period * 6 | r.air
    sample[1].interface.range(1, 10)
    return r.Experiment(sample=sample, probe=make_q_probe())


@register_model("exact")
def build_expressions():
    total, angle = r.Parameter(200, name="total").range(100, 400), r.Parameter(50, name="angle").range(20, 70)
    sample = make_film_stack()
    sample["film"].thickness.equals(total * pmath.sind(angle) ** 2)
    sample["cap"].thickness = pmath.max(total - sample["film"].thickness, 25) / 2
    sample["cap"].material.rho = 2 + pmath.tanh(angle / 50) + abs(pmath.log(total / 250))
    sample["cap"].interface = pmath.sqrt(sample.thickness) / 4
    return r.Experiment(sample=sample, probe=make_q_probe())


@register_model("exact")
def build_priors_and_constraints():
    sample = make_film_stack()
    sample["film"].material.rho.dev(0.05)
    sample["cap"].thickness.dev(3)
    limit = sample["film"].interface * sample["cap"].thickness <= 240
    return r.FitProblem(r.Experiment(sample=sample, probe=make_q_probe()), constraints=[limit])


@register_model("exact")
def build_free_variables_and_weights():
    sample = make_film_stack()
    sample["cap"].material.rho.value = 2
    free = r.FreeVariables(names=["dry", "wet"], rho=sample["cap"].material.rho)
    free.rho.range(0, 5)
    free.rho["wet"].value = 4
    return r.FitProblem(
        [r.Experiment(sample=sample, probe=make_q_probe()) for _ in range(2)], freevars=free, weights=[1, 0.5]
    )


@register_model("approximate")
def build_angle_offset_and_broadening():
    probe = make_angle_probe(theta_offset=0.01, sample_broadening=0.02)
    probe.theta_offset.range(-0.03, 0.03)
    probe.sample_broadening.range(0, 0.05)
    return r.Experiment(sample=make_film_stack(), probe=probe)


@register_model("approximate")
def build_probe_set():
    wavelengths = np.geomspace(2.5, 10, 40)
    probes = [
        r.NeutronProbe(T=angle, dT=0.02 * angle, L=wavelengths, dL=0.02, name=f"at {angle}") for angle in (0.5, 1.6)
    ]
    probes[1].intensity.range(0.8, 1.2)
    for probe in probes:
        probe.theta_offset.range(-0.01, 0.01)
    return r.Experiment(sample=make_film_stack(), probe=r.ProbeSet(probes))


@register_model("exact")
def build_q_offset_in_log():
    probe = refl1d_ml.with_q_offset(make_q_probe())
    probe.q_offset.value = 4e-4
    return refl1d_ml.LogExperiment(sample=make_film_stack(), probe=probe)


@register_model("exact")
def build_patches():
    full_stack = make_film_stack()
    experiment = r.MixedExperiment(
        samples=[full_stack, full_stack[0] | full_stack[2] | r.air], ratio=[0.7, 0.3], probe=make_q_probe()
    )
    experiment.ratio[0].range(0.2, 1)
    return experiment


@register_model("exact")
def build_collinear():
    return r.Experiment(
        sample=make_film_stack(make_magnetism(), make_magnetism(90)), probe=make_polarized_probe((1, 0, 0, 1), H=0.5)
    )


@register_model("exact")
def build_dead_layers():
    magnetism = make_magnetism(dead_below=10, dead_above=15)
    magnetism.dead_below.range(0, 20)
    magnetism.dead_above.range(0, 20)
    return r.Experiment(sample=make_film_stack(magnetism), probe=make_polarized_probe((1, 0, 0, 1), Aguide=90))


@register_model("approximate")
def build_magnetic_roughness():
    magnetism = make_magnetism(interface_below=8, interface_above=3, extent=2)
    magnetism.interface_below.range(1, 12)
    return r.Experiment(sample=make_film_stack(magnetism), probe=make_polarized_probe((1, 0, 0, 1)))


@register_model("exact")
def build_canted():
    return r.Experiment(sample=make_film_stack(make_magnetism(220), make_magnetism(170)), probe=make_polarized_probe())


@register_model("exact")
def build_canted_in_a_tilted_field():
    probe = make_polarized_probe(H=0.3, Aguide=240, is_back_reflection=True)
    probe.Aguide.range(200, 270)
    return r.Experiment(sample=make_film_stack(make_magnetism(200)), probe=probe)


@register_model("exact")
def build_magnetic_substrate():
    sample = make_film_stack()
    sample[0].magnetism = make_magnetism(230)
    return r.Experiment(sample=sample, probe=make_polarized_probe())


@register_model("exact")
def build_polarized_without_magnetism():
    return r.Experiment(sample=make_film_stack(), probe=make_polarized_probe())


@register_model("approximate")
def build_twist():
    magnetism = r.MagnetismTwist(rhoM=(1.5, 1), thetaM=(270, 200))
    magnetism.thetaM[1].range(150, 270)
    return r.Experiment(sample=make_film_stack(None, magnetism), probe=make_polarized_probe(), dz=2)


def _make_solvent_experiment(layer, **options):
    sample = r.SLD("Si", rho=2.07)(0, 3) | r.SLD("oxide", rho=3.5)(20, 3) | layer | r.SLD("D2O", rho=6.3)
    sample[1].thickness.range(10, 40)
    return r.Experiment(sample=sample, probe=make_q_probe(back_reflectivity=True), **options)


@register_model("approximate")
def build_brush():
    materials = {"polymer": r.SLD("PS", rho=1.4), "solvent": r.SLD("D2O", rho=6.3)}
    layer = r.PolymerBrush(thickness=300, base_vf=70, base=50, length=120, power=2, sigma=8, **materials)
    for parameter, low, high in (
        (layer.base_vf, 40, 90),
        (layer.base, 10, 100),
        (layer.length, 50, 160),
        (layer.sigma, 3, 12),
    ):
        parameter.range(low, high)
    return _make_solvent_experiment(layer, dz=2, dA=0.3)


@register_model("approximate")
def build_free_form():
    layer = r.FreeLayer(
        below=r.SLD("a", rho=3.5), above=r.SLD("b", rho=6.3), thickness=120, z=[0.3, 0.7], rho=[1, 4], irho=[0, 0]
    )
    layer.thickness.range(80, 160)
    for parameter in layer.rho:
        parameter.range(0, 6)
    return _make_solvent_experiment(layer, dz=2)


@register_model("approximate")
def build_function_of_depth():
    layer = FunctionalProfile(
        150, 0, profile=lambda z, depth, decay: 6.3 - depth * np.exp(-z / decay), depth=4, decay=25
    )
    layer.depth.range(1, 6)
    layer.decay.range(10, 40)
    return _make_solvent_experiment(layer, dz=1)


@register_model("approximate")
def build_stepped_interfaces():
    return r.Experiment(sample=make_film_stack(), probe=make_q_probe(), step_interfaces=True, dz=1)


@register_model("reference")
def build_coherent_patches():
    full_stack = make_film_stack()
    return r.MixedExperiment(
        samples=[full_stack, full_stack[0] | r.air], ratio=[0.7, 0.3], probe=make_q_probe(), coherent=True
    )


@register_model("exact")
def build_fitted_repeat_count():
    period = r.SLD("Ni", rho=9.4)(40, 4) | r.SLD("Ti", rho=-1.9)(30, 5)
    period[0].thickness.range(30, 50)
    sample = r.SLD("Si", rho=2.07)(0, 3) | period * 4 | r.air
    sample[1].repeat.range(2, 7)
    return r.Experiment(sample=sample, probe=make_q_probe())


class ScaledExperiment(r.Experiment):
    def reflectivity(self, resolution=True, interpolation=0):
        q, theory = super().reflectivity(resolution, interpolation)
        return q, theory * (1 + q)


@register_model("reference")
def build_overridden_reflectivity():
    return ScaledExperiment(sample=make_film_stack(), probe=make_q_probe())


class MaskedExperiment(r.Experiment):
    def residuals(self):
        return super().residuals() * (np.arange(self.numpoints()) != 40)


@register_model("reference")
def build_overridden_residuals():
    return MaskedExperiment(sample=make_film_stack(), probe=make_q_probe())


@register_model("reference")
def build_negative_q():
    probe = make_q_probe(np.append([-0.03, -0.02], Q), back_absorption=0.6)
    probe.back_absorption.range(0.2, 1)
    return r.Experiment(sample=make_film_stack(), probe=probe)
