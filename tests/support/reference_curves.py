"""refl1d's own theory and Jacobian, to compare the evaluator with."""

import numpy as np


def compute_reference_theory(problem, values):
    problem.setp(values)
    curves = []
    for model in problem.models:
        theory = model.reflectivity()
        curves += [part[1] for part in theory if part is not None] if model.probe.polarized else [theory[1]]
    return np.hstack(curves)


def compute_relative_errors(evaluator, points, floor=1e-12):
    """(point, datum)"""
    all_values = evaluator.space.denormalize(points)
    expected = np.array([compute_reference_theory(evaluator.problem, values) for values in all_values])
    actual = evaluator.compute_reflectivity(points)[:, evaluator.reference_order]
    return np.abs(actual - expected) / (expected + floor)


def compute_jacobian_errors(evaluator, point, step=1e-6):
    """By label: the relative error of each column of the Jacobian against central differences of refl1d."""
    problem, space = evaluator.problem, evaluator.space
    jacobian = evaluator.compute_jacobian(point[None])[0][1:, evaluator.reference_order]

    def compute_residuals(shifted_point):
        problem.setp(space.low + shifted_point[space.parameter_slice] * space.span)
        return problem.residuals()

    errors = {}
    floor = 0.01 * np.linalg.norm(jacobian[space.parameter_slice], axis=1).max(
        initial=1
    )  # for a parameter without effect
    for index, offset in enumerate(step * np.eye(len(point))[space.parameter_slice]):
        expected = (compute_residuals(point + offset) - compute_residuals(point - offset)) / (2 * step)
        error = np.linalg.norm(jacobian[index] - expected) / max(np.linalg.norm(expected), floor)
        errors[f"{index} {space.labels[index]}"] = error
    return errors
