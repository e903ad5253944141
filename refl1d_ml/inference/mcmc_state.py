"""Posterior samples as the state of bumps' DREAM, which refl1d's uncertainty files, plots and sessions read."""

import numpy as np
from bumps.dream.state import MCMCDraw

from refl1d_ml.compat import append_generations
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.inference.posterior_sampling import PosteriorSamples
from refl1d_ml.optimize.defect_correction import Minimum


def make_mcmc_state(evaluator: Evaluator, samples: PosteriorSamples, best: Minimum) -> MCMCDraw:
    """bumps' record of the samples. Its logp is −nllf, and its last sample is the best fit, as in bumps' own DREAM."""
    space, problem, (length, chain_count, _) = evaluator.space, evaluator.problem, samples.points.shape
    # The kernel's rounding must not rank a sample above the best fit.
    costs = np.maximum(samples.costs, best.nllf + 1e-6 * (1 + abs(best.nllf)))
    values = space.denormalize(samples.points)
    values[-1, -1], costs[-1, -1] = space.denormalize(best.point), best.nllf
    state = MCMCDraw(length, length, 1, space.parameter_count, chain_count, Ncr=3, thinning=1)
    append_generations(state, values, -costs)
    state.labels, state.title, state.portion = list(space.labels), getattr(problem, "name", None), 1.0
    if hasattr(problem, "derive_vars"):
        state.set_derived_vars(problem.derive_vars[0], labels=problem.derive_vars[1])
    for name in ("visible_vars", "integer_vars"):
        if getattr(problem, name, None) is not None:
            getattr(state, f"set_{name}")(getattr(problem, name))
    return state
