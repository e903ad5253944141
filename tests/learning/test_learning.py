"""Noise, the training loop and export, against closed forms."""

import subprocess
import sys
import time
from dataclasses import replace
from unittest.mock import DEFAULT, Mock

import numpy as np
import pytest

from refl1d_ml.errors import InputError
from refl1d_ml.learning import noise, registry, runtime
from refl1d_ml.learning.backend import keras
from refl1d_ml.learning.cards import Card
from refl1d_ml.learning.data import Batch
from refl1d_ml.learning.export import to_onnx
from refl1d_ml.learning.plan import Plan
from refl1d_ml.learning.training import train

SLOPES = np.array([[1.0], [-2.0], [0.5]], "float32")
SHORT_PLAN = Plan(steps=300, batch_size=32, learning_rate=0.05, held_out=500, xla=False)


def generate_linear_batch(count, rng):
    inputs = rng.standard_normal((count, 3), "float32")
    return Batch(inputs, inputs @ SLOPES)


def build_linear_model():
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])


def compute_squared_error(targets, outputs):
    return keras.ops.square(targets - outputs)


@pytest.mark.parametrize(
    ("add_noise", "value", "setting", "sigma"),
    [
        (noise.add_gaussian_noise, 2.0, 0.3, 0.3),
        (noise.add_counting_noise, 0.5, 4.0, np.sqrt(2) / 4),
        (noise.add_counting_noise, 0.5, 2e4, 100 / 2e4),
        (noise.add_uniform_noise, 2.0, 0.3, 0.6 / np.sqrt(3)),
        (noise.add_scale_error, 2.0, 0.1, 0.2 / np.sqrt(3)),
    ],
)
def test_noise_has_expected_mean_and_std(add_noise, value, setting, sigma):
    clean = np.full((40_000, 2), value)
    noisy = add_noise(clean, setting, np.random.default_rng(0))
    assert noisy.dtype == np.float32
    assert (clean == value).all()
    assert noisy.mean() == pytest.approx(value, abs=0.02 * sigma)
    assert noisy.std() == pytest.approx(sigma, rel=0.02)
    assert np.corrcoef(noisy.T)[0, 1] == pytest.approx(float(add_noise is noise.add_scale_error), abs=0.02)


@pytest.mark.slow
def test_training_reaches_noise_floor_and_inference_needs_no_tensorflow():
    def add_noise(batch, rng):
        return Batch(batch.inputs, noise.add_gaussian_noise(batch.targets, 0.1, rng))

    reports = []
    result = train(
        build_linear_model,
        compute_squared_error,
        generate_linear_batch,
        replace(SHORT_PLAN, xla=None),
        augment=add_noise,
        report=reports.append,
    )
    assert result.scores["loss"] == pytest.approx(0.01, rel=0.2)
    assert (reports[-1].step, reports[-1].completed_fraction) == (300, 1)
    registry.register(Card("line", "test", "3 to 1"), to_onnx(result.model, result.held_out.inputs))
    script = """
import sys, numpy
from refl1d_ml.learning import runtime
print(*runtime.find("test", "3 to 1").run(numpy.eye(3))[0].ravel())
assert not {"tensorflow", "keras", "onnx"} & set(sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert np.array(output.split(), float) == pytest.approx(SLOPES.ravel(), abs=0.02)


@pytest.mark.slow
def test_resumed_run_equals_uninterrupted_run(tmp_path):
    plan = replace(SHORT_PLAN, steps=44, reuse=1)
    path = tmp_path / "run.npz"
    uninterrupted = train(build_linear_model, compute_squared_error, generate_linear_batch, plan, seed=3)
    # The validation batch and two blocks of 8 steps are augmented before the interrupt.
    augment = Mock(wraps=lambda batch, _: batch, side_effect=[DEFAULT] * 3 + [KeyboardInterrupt] + [DEFAULT] * 9)
    with pytest.raises(KeyboardInterrupt):
        train(
            build_linear_model,
            compute_squared_error,
            generate_linear_batch,
            plan,
            seed=3,
            checkpoint=path,
            augment=augment,
        )
    resumed = train(
        build_linear_model, compute_squared_error, generate_linear_batch, plan, seed=3, checkpoint=path, augment=augment
    )
    assert augment.call_count == 4 + 1 + 4  # the remaining 28 steps are four blocks
    np.testing.assert_array_equal(resumed.outputs, uninterrupted.outputs)
    with pytest.raises(InputError, match="saved with seed=3, not 4"):
        train(build_linear_model, compute_squared_error, generate_linear_batch, plan, seed=4, checkpoint=path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="Delete it"):
        train(build_linear_model, compute_squared_error, generate_linear_batch, plan, seed=3, checkpoint=path)


@pytest.mark.slow
def test_time_budget_ends_training_and_limits_replay():
    def generate_slowly(count, rng):
        time.sleep(0.1)
        return generate_linear_batch(count, rng)

    scores = train(
        build_linear_model, compute_squared_error, generate_slowly, replace(SHORT_PLAN, steps=None, seconds=2.0)
    ).scores
    assert scores["seconds"] >= 2
    assert scores["steps"] * SHORT_PLAN.batch_size <= SHORT_PLAN.reuse * scores["samples"]


@pytest.mark.slow
def test_multiple_inputs_and_outputs_train_in_bfloat16_despite_nan_sample():
    def build_model():
        left, right = keras.Input((3,)), keras.Input((2,))
        return keras.Model((left, right), (keras.layers.Dense(1)(left), keras.layers.Dense(2)(right)))

    def generate_batch(count, rng):
        left, target = generate_linear_batch(count, rng)
        right = rng.standard_normal((count, 2), "float32")
        if count != SHORT_PLAN.held_out:
            target[0] = np.nan
        return Batch((left, right), {"left": target, "right": -right})

    def compute_loss(targets, outputs):
        return compute_squared_error(targets["left"], outputs[0]) + compute_squared_error(targets["right"], outputs[1])

    result = train(build_model, compute_loss, generate_batch, replace(SHORT_PLAN, bfloat16=True))
    assert result.scores["samples"] == 10 * 8 * 32
    left, right = runtime.Session(to_onnx(result.model, result.held_out.inputs)).run(np.eye(3), np.ones((3, 2)))
    np.testing.assert_allclose(left, SLOPES, atol=0.03)
    np.testing.assert_allclose(right, -1, atol=0.03)


@pytest.mark.slow
def test_simulator_exception_propagates():
    def raise_after_validation_batch(count, rng):
        if count != SHORT_PLAN.held_out:
            raise ZeroDivisionError
        return generate_linear_batch(count, rng)

    with pytest.raises(ZeroDivisionError):
        train(build_linear_model, compute_squared_error, raise_after_validation_batch, SHORT_PLAN)


@pytest.mark.parametrize("settings", [{}, {"seconds": 0}, {"seconds": float("nan")}, {"steps": -1}])
def test_plan_requires_positive_budget(settings):
    with pytest.raises(InputError, match=r"seconds|steps"):
        Plan(**settings)


def test_negative_seed_raises():
    with pytest.raises(InputError, match="seed must be an integer of at least 0; got -1"):
        train(build_linear_model, compute_squared_error, generate_linear_batch, SHORT_PLAN, seed=-1)
