"""Moments in μB per formula unit, magnetization in emu/cm³, and magnetic SLD in 1e-6/Å².

One emu/cm³ is one kA/m. Each function takes numbers, arrays or bumps parameters.
"""

import math
from typing import Any

import periodictable
from scipy.constants import Avogadro, hbar, mu_0, physical_constants

_BOHR_MAGNETON = 1e3 * physical_constants["Bohr magneton"][0]  # emu
_NEUTRON_MASS, _NEUTRON_MOMENT = (abs(physical_constants[f"neutron {name}"][0]) for name in ("mass", "mag. mom."))
# m μ B / 2πħ² with B = μ0 M, from kA/m and to 1e-6/Å².
SLD_PER_MAGNETIZATION = _NEUTRON_MASS * _NEUTRON_MOMENT * mu_0 / (2 * math.pi * hbar**2) * 1e3 * 1e-14


def magnetization_of_moment(moment: Any, formula: Any, density: Any) -> Any:
    """`formula` is anything that periodictable reads, and `density` is in g/cm³."""
    return moment * density * (Avogadro * _BOHR_MAGNETON / periodictable.formula(formula).mass)


def moment_of_magnetization(magnetization: Any, formula: Any, density: Any) -> Any:
    return magnetization / magnetization_of_moment(1.0, formula, density)


def sld_of_magnetization(magnetization: Any) -> Any:
    return magnetization * SLD_PER_MAGNETIZATION


def magnetization_of_sld(sld: Any) -> Any:
    return sld / SLD_PER_MAGNETIZATION
