"""Rings of neither α nor β, such as a thermocouple's, and the cubic lattices that explain them."""

from dataclasses import dataclass

import numpy as np
import periodictable

from refl1d_ml.arrays import BoolArray, FloatArray
from refl1d_ml.xrd.cake import Cake
from refl1d_ml.xrd.peaks import INDEXED_BIN_COUNT, Peaks

# h² + k² + l² of the rings.
_CUBIC_RINGS = {"FCC": (3, 4, 8, 11, 12, 16, 19, 20, 24), "BCC": (2, 4, 6, 8, 10, 12)}
# Å. From iron to the rock salt and fluorite structures of carbides and oxides.
_LATTICE_CONSTANTS = {"FCC": np.geomspace(3.4, 5.6, 1000), "BCC": np.geomspace(2.8, 3.7, 560)}
_MAX_RELATIVE_WIDTH = 3  # Of the median. A wider peak is a halo, which is part of the background.
_MIN_UNIDENTIFIED_FRACTION = 0.01  # The network is trained with weaker rings, and sharp spots mimic them.
_EXPANSION_RANGE = (0.997, 1.015)  # Of an element's lattice constant, from its tabulated value.


@dataclass(frozen=True)
class Impurity:
    """Empty for a pattern of only α and β. Fractions are of the total ring intensity."""

    q: FloatArray
    """(ring,) Å⁻¹: the peaks of neither phase, and all rings of `structures`, also those that α or β hide."""
    peak_q: FloatArray
    fraction: float
    """In the peaks of neither phase."""
    unidentified_fraction: float
    """In the strongest of them that `structures` do not explain. Its phase may have hidden rings as strong."""
    structures: dict[str, float]
    """The lattice constant (Å) of each cubic structure that explains the most peaks."""
    is_cubic_peak: BoolArray
    """(peak,) for all peaks of the pattern, whether a ring of `structures` is on it."""

    def format_structures(self) -> str:
        names = [f"{name} with a = {a:.3f} Å{_format_elements(name, a)}" for name, a in self.structures.items()]
        return f", and matches {' or '.join(names)}" if names else ""

    def format_note(self) -> str:
        return (
            f"{self.fraction:.1%} of the ring intensity, at q = {', '.join(f'{q:.2f}' for q in self.peak_q)} 1/Å, "
            f"belongs to neither α nor β{self.format_structures()}."
        )


def identify_impurity(cake: Cake, peaks: Peaks, alloy_bins: FloatArray, beta_range: FloatArray) -> Impurity:
    """`alloy_bins` are the positions of the rings of α and β, and `beta_range` the limits of β's a in Å."""
    is_other_peak = ~peaks.find_overlaps(alloy_bins).any(axis=0) & (peaks.relative_widths < _MAX_RELATIVE_WIDTH)
    structures = _CUBIC_RINGS if is_other_peak.sum() > 1 else ()
    matches = {name: _match_cubic(cake, peaks, is_other_peak, name, beta_range) for name in structures}
    min_count = max([2, *(count for count, _, _ in matches.values())])
    matches = {name: match for name, match in matches.items() if match[0] == min_count}
    cubic_bins = np.concatenate([[], *(bins for _, _, bins in matches.values())])
    is_cubic_peak = np.asarray(peaks.find_overlaps(cubic_bins).any(axis=0))
    if peaks.fractions @ (is_other_peak & ~is_cubic_peak) < _MIN_UNIDENTIFIED_FRACTION:
        is_other_peak &= is_cubic_peak
    is_unidentified = is_other_peak & ~is_cubic_peak
    bins = np.sort(np.append(cubic_bins, peaks.positions[is_unidentified]))
    return Impurity(
        cake.grid.compute_q(bins[np.diff(bins, prepend=-np.inf) > 1]),
        cake.grid.compute_q(peaks.positions[is_other_peak]),
        float(peaks.fractions @ is_other_peak),
        float(peaks.fractions[is_unidentified].max(initial=0)),
        {name: a for name, (_, a, _) in matches.items()},
        is_cubic_peak,
    )


def _match_cubic(
    cake: Cake, peaks: Peaks, is_other_peak: BoolArray, name: str, beta_range: FloatArray
) -> tuple[int, float, FloatArray]:
    """The best lattice of a structure: the number of other peaks that it explains, its constant and its ring bins."""
    # An FCC lattice has every ring of a BCC lattice that is √2 times smaller. Neither may replace β.
    low, high = beta_range * (2**0.5 if name == "FCC" else 1)
    constants = _LATTICE_CONSTANTS[name]
    constants = constants[(constants < low) | (constants > high)]
    bins = cake.grid.compute_bin_positions(2 * np.pi * np.sqrt(_CUBIC_RINGS[name]) / constants[:, None])
    is_in_range = (bins > 0) & (bins < INDEXED_BIN_COUNT)
    is_measured = is_in_range & (cake.coverage.take(bins.astype(int), mode="clip") > 0)
    is_missing = is_measured & ~peaks.find_overlaps(bins).any(axis=2)
    matches = peaks.match_rings(bins)[:, is_other_peak]
    index = np.argmax(matches.sum(axis=1) - 0.3 * is_missing.sum(axis=1))
    count = int((matches[index] > 0.2).sum())
    return count * (is_missing[index].sum() <= count), float(constants[index]), bins[index, is_in_range[index]]


def _format_elements(structure: str, a: float) -> str:
    symbols = [
        element.symbol
        for element in periodictable.elements
        if (cell := getattr(element, "crystal_structure", None))
        and cell["symmetry"].upper() == structure
        and _EXPANSION_RANGE[0] < a / cell["a"] < _EXPANSION_RANGE[1]
    ]
    return f" (as in {', '.join(symbols)})" if symbols else ""
