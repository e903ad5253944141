"""refl1d's resolution as a banded linear map from R at the nodes to the data."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array, vstack

from refl1d_ml.arrays import FloatArray, IntArray, RecordArray
from refl1d_ml.forward.backends.kernels.convolution import BAND, WIDTH_ROW_COUNT
from refl1d_ml.forward.backends.kernels.resolution_weights import fill_weights
from refl1d_ml.forward.tables import DatasetResponse
from refl1d_ml.numerics.simd import SIMD_WIDTH

# refl1d integrates to the first node at or beyond this many standard deviations.
TRUNCATION_SIGMAS = {"normal": math.sqrt(2 * math.log(1000)), "uniform": math.sqrt(3)}
MAX_MATRIX_ENTRIES = 2_000_000  # in memory at once
# A fitted σ is expanded in Chebyshev polynomials of asinh(σ / scale), with this fraction of the largest σ as scale.
WIDTH_SCALE = 0.15
WIDTH_TOLERANCE = 1e-3  # of the weights, at refinement 0
MAX_TERM_COUNT = 24


@dataclass(frozen=True, eq=False)
class Resolution:
    """The resolution of one data set over the ranges of its broadening and its angle offset."""

    q: FloatArray  # (datum,) 1/Å
    shape: str
    widths: FloatArray  # (term, datum) σ in 1/Å at the Chebyshev nodes, increasing; one term if σ is constant
    width_table: FloatArray  # (WIDTH_ROW_COUNT, datum), for `apply_resolution`

    @classmethod
    def from_detector(
        cls, detector: DatasetResponse, broadenings: FloatArray, angles: FloatArray, refinement: int
    ) -> Self:
        """`broadenings` and `angles` are samples that span the ranges, in degrees."""
        q, shape, variance = detector.q, detector.dataset.probe.resolution, detector.variance
        inverse_q = 1 / np.maximum(np.abs(detector.measured_q), 1e-6)
        if detector.broadening == 0 and detector.stretch.max() * np.nanmax(np.abs(angles)) < 1e-3:
            return cls(q, shape, np.sqrt(variance[:1]), np.vstack([np.zeros((WIDTH_ROW_COUNT - 1, len(q))), inverse_q]))
        low, high = np.nanmin(broadenings), np.nanmax(broadenings)
        vertex = np.clip(-variance[1] / np.maximum(2 * variance[2], 1e-300), low, high)
        variances = np.array([variance[0] + b * (variance[1] + b * variance[2]) for b in (low, high, vertex)])
        # A negative broadening can focus the beam through zero width.
        min_variance = np.where(variances.min(axis=0) * variances.max(axis=0) < 0, 0, np.abs(variances).min(axis=0))
        stretches = np.maximum(1 + np.outer([np.nanmax(angles), np.nanmin(angles)], detector.stretch), 0.25)
        extrema = np.sqrt([min_variance, np.abs(variances).max(axis=0)]) / stretches
        scale = np.maximum(WIDTH_SCALE * extrema[1], 1e-9)
        lower, upper = np.arcsinh(extrema / scale)
        center, half_range = (upper + lower) / 2, np.maximum((upper - lower) / 2, 1e-3)
        # The weights are analytic in ln σ within about 0.7 of the real axis, which gives the rate of convergence.
        term_count = math.log(3**refinement / WIDTH_TOLERANCE) / math.asinh(0.7 / half_range.max())
        points = np.polynomial.chebyshev.chebpts1(min(max(math.ceil(term_count), 2), MAX_TERM_COUNT))
        widths = scale * np.abs(np.sinh(center + half_range * points[:, None]))
        return cls(
            q, shape, widths, np.array([*(variance / scale**2), detector.stretch, center, 1 / half_range, inverse_q])
        )

    def find_support(self, nodes: FloatArray, term: int = -1) -> tuple[IntArray, IntArray]:
        """(datum,): the first and the last node that the resolution covers."""
        radius = TRUNCATION_SIGMAS[self.shape] * self.widths[term]
        first = np.clip(np.searchsorted(nodes, self.q - radius, side="right") - 1, 0, len(nodes) - 2)
        return first, np.clip(np.searchsorted(nodes, self.q + radius), first + 1, len(nodes) - 1)

    def build_matrix(self, nodes: FloatArray, term: int, rows: slice | IntArray) -> csr_array:
        """(row, node): refl1d's weights for the data in `rows`."""
        first, last = (indices[rows] for indices in self.find_support(nodes, term))
        counts = last - first + 1
        offsets = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
        indices = (np.arange(offsets[-1]) + np.repeat(first - offsets[:-1], counts)).astype(np.int32)
        weights, q, dq = np.zeros(len(indices)), self.q[rows].copy(), self.widths[term, rows].copy()
        fill_weights(nodes, q, dq, self.shape == "uniform", offsets, indices, weights)
        return csr_array((weights, indices, offsets), shape=(len(q), len(nodes)))

    def build_convolution(self, nodes: FloatArray, interpolation: csr_array | None) -> Convolution:
        """From R at the selected nodes of `interpolation` (node, selected node), or else at all `nodes`."""
        first, last = self.find_support(nodes)
        step = max(MAX_MATRIX_ENTRIES // int((last - first).max()), 1)
        blocks = (
            self.build_matrix(nodes, term, slice(start, start + step))
            for term in range(len(self.widths))
            for start in range(0, len(self.q), step)
        )
        products = [block if interpolation is None else block @ interpolation for block in blocks]
        return Convolution(vstack(products, format="csr") if len(products) > 1 else products[0], self.width_table)


@dataclass(frozen=True, eq=False)
class Convolution:
    matrix: csr_array  # (term × datum, node): the weights for each of `Resolution.widths`
    width_table: FloatArray  # as in `Resolution`

    @property
    def data_count(self) -> int:
        return self.width_table.shape[1]

    @property
    def term_count(self) -> int:
        return int(self.matrix.shape[0]) // self.data_count

    def average(self, bin_starts: IntArray, weights: FloatArray, interpolation: csr_array) -> Convolution:
        """To the sum of `weights` (datum,) × theory in each bin, from the selected nodes of `interpolation`."""
        count = self.matrix.shape[0]
        offsets = np.append(np.add.outer(np.arange(0, count, self.data_count), bin_starts), count).astype(np.int32)
        averaging = csr_array((np.tile(weights, self.term_count), np.arange(count, dtype=np.int32), offsets))
        middles = (bin_starts + offsets[1 : len(bin_starts) + 1]) // 2
        return Convolution(averaging @ self.matrix @ interpolation, self.width_table[:, middles])

    def pack_bands(self) -> tuple[RecordArray, FloatArray]:
        """The bands, and their weights (diagonal, term, SIMD_WIDTH)."""
        matrix, term_count, band_count = self.matrix, self.term_count, -(-self.data_count // SIMD_WIDTH)
        counts, (terms, data) = np.diff(matrix.indptr), np.divmod(np.arange(matrix.shape[0]), self.data_count)
        term, band, lane = (np.repeat(item, counts) for item in (terms, *np.divmod(data, SIMD_WIDTH)))
        diagonal, starts = matrix.indices - lane, matrix.indptr[:-1].reshape(term_count, -1)[:, ::SIMD_WIDTH]
        lowest = np.minimum.reduceat(diagonal, starts.ravel()).reshape(starts.shape).min(axis=0)
        highest = np.maximum.reduceat(diagonal, starts.ravel()).reshape(starts.shape).max(axis=0)
        bands = np.zeros(band_count, BAND)
        bands["node"], bands["count"] = lowest, highest - lowest + 1
        bands["start"] = bands["count"].cumsum() - bands["count"]
        weights = np.zeros((term_count, bands["count"].sum(), SIMD_WIDTH))
        weights[term, (bands["start"] - lowest)[band] + diagonal, lane] = matrix.data
        if term_count > 1:
            points = np.polynomial.chebyshev.chebpts1(term_count)
            weights = np.tensordot(
                np.linalg.inv(np.polynomial.chebyshev.chebvander(points, term_count - 1)), weights, 1
            )
        bands["start"] *= term_count
        return bands, weights.transpose(1, 0, 2)
