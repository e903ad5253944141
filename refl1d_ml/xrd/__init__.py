"""The β fraction of an HCP α + BCC β alloy, from X-ray diffraction patterns.

crystallography                      crystals, rings and alloys
stacks, io                           files to patterns
geometry, bad_pixels, integration    patterns to histograms and cakes (cake)
peaks, indexing, impurities          approximate lattice constants, and the rings of neither phase
refinement, wilson                   refined lattice constants and ring intensities
direct_comparison                    the β fraction from ring intensities, for coarse grains and impurities
linearity, saturation                defects of the detector; ring_fit is the fit behind saturation and refinement
estimator, prediction, batch_job     the β fraction of a pattern, of a file and of a series
models, simulation                   the networks and their training data
"""

from refl1d_ml.xrd.crystallography import Alloy
from refl1d_ml.xrd.estimator import Prediction
from refl1d_ml.xrd.prediction import predict, predict_frames

__all__ = ["Alloy", "Prediction", "predict", "predict_frames"]
