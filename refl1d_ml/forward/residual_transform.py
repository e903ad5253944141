"""The map from computed reflectivity to residuals."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from refl1d_ml.arrays import FloatArray

LOG_GAIN = 1e6  # asinh(LOG_GAIN × theory / R) approximates the logarithm, and is finite at zero


class Correlation(NamedTuple):
    """Whitens the correlated residuals of one data set, by subtracting Σ v (v · residuals) over the `vectors`."""

    data_slice: slice
    vectors: FloatArray  # (vector, datum), orthogonal


@dataclass(frozen=True, eq=False)
class ResidualTransform:
    """residual = offset + linear_weight × theory + log_weight × asinh(log_gain × theory). Each array is (datum,)."""

    offset: FloatArray
    linear_weight: FloatArray
    log_weight: FloatArray
    log_gain: FloatArray
    correlations: tuple[Correlation, ...] = ()

    @classmethod
    def from_data(cls, data: FloatArray, weight: FloatArray, is_logarithmic: np.ndarray) -> Self:
        """refl1d's (data − theory) × weight, or ln(data / theory) × data × weight where `is_logarithmic`."""
        scaled = data * weight
        return cls(
            offset=scaled * np.where(is_logarithmic, np.arcsinh(LOG_GAIN), 1),
            linear_weight=np.where(is_logarithmic, 0, -weight),
            log_weight=np.where(is_logarithmic, -scaled, 0),
            log_gain=LOG_GAIN / np.where(is_logarithmic, data, np.inf),
        )

    def stack_arrays(self) -> FloatArray:
        """(4, datum), in the order of the fields."""
        return np.array([self.offset, self.linear_weight, self.log_weight, self.log_gain])

    def add_offset(self, offset: FloatArray) -> Self:
        return replace(self, offset=self.offset + offset)

    def scale_errors(self, factor: FloatArray | float) -> Self:
        """The transform for error bars that are `factor` times as large."""
        return replace(
            self,
            offset=self.offset / factor,
            linear_weight=self.linear_weight / factor,
            log_weight=self.log_weight / factor,
        )

    def apply(self, theory: FloatArray) -> FloatArray:
        """(batch, row, datum): from reflectivity in row 0 and its derivatives below, to the same for the residuals."""
        argument = self.log_gain * theory[:, :1]
        rows = theory * (self.linear_weight + self.log_weight * self.log_gain / np.hypot(1, argument))
        rows[:, :1] = self.offset + self.linear_weight * theory[:, :1] + self.log_weight * np.arcsinh(argument)
        for data_slice, vectors in self.correlations:
            rows[..., data_slice] -= rows[..., data_slice] @ vectors.T @ vectors
        return rows
