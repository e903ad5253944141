"""Translates refl1d's materials to scattering length densities."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from refl1d.sample import material

from refl1d_ml import compat
from refl1d_ml.forward.tape.recorder import Value
from refl1d_ml.forward.translate.expressions import ExpressionTranslator


def translate_material(substance: Any, probe_cache: Any, translator: ExpressionTranslator) -> tuple[Value, Value]:
    """The SLD and the absorption in 1e-6/Å²."""
    method = type(substance).sld
    if method is material.Vacuum.sld:
        return 0.0, 0.0
    if method is material.SLD.sld:
        return translator(substance.rho), translator(substance.irho)
    if method is material.BaseMaterial.sld:
        rho, irho, _ = probe_cache.scattering_factors(compat.get_formula(substance), density=1.0)
        return translator(substance.density) * float(rho), translator(substance.density) * float(irho)
    if method is material.Mixture.sld:
        components = [substance.base, *substance.material]
        fractions = [translator(percentage) / 100 for percentage in substance.fraction]
        fractions.insert(0, 1 - sum(fractions, 0.0))
        translator.require_positive(fractions[0])
        if compat.has_mass_fractions(substance):
            densities = [translator(component.density) for component in components]
            volumes = [fraction / density for fraction, density in zip(fractions, densities, strict=True)]
            fractions = [volume / sum(volumes, 0.0) for volume in volumes]
        rhos, irhos = zip(*(translate_material(item, probe_cache, translator) for item in components), strict=True)
        return _sum_products(fractions, rhos), _sum_products(fractions, irhos)
    name = f"the material {getattr(substance, 'name', '')!r} of type {type(substance).__name__}"
    rho, irho = translator.record_callback(
        name, lambda: np.ravel(substance.sld(probe_cache)), substance.parameters(), 2
    )
    return rho, irho


def _sum_products(weights: Sequence[Value], values: Sequence[Value]) -> Value:
    return sum((weight * value for weight, value in zip(weights, values, strict=True)), 0.0)
