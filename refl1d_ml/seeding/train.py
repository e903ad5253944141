"""Trains a network for one problem, and registers it."""

import hashlib
import logging
import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cloudpickle

from refl1d_ml.errors import InputError
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.forward.parameter_space import preserve_parameter_values
from refl1d_ml.learning import registry
from refl1d_ml.learning.cards import Card, clean_name
from refl1d_ml.learning.dependencies import check_training_dependencies
from refl1d_ml.learning.runtime import Network, Session
from refl1d_ml.numerics.workers import Worker, WorkerError, wait_for_workers
from refl1d_ml.options import check_is_problem
from refl1d_ml.progress import show_progress
from refl1d_ml.seeding.common.budget import TrainingBudget
from refl1d_ml.seeding.lookup import in_memory_networks

logger = logging.getLogger(__name__)

_TRAINABLE_NETS = ("regressor", "vae")
_POLL_INTERVAL = 0.05  # seconds


def train(
    problem: Any, net: str = "regressor", minutes: float = 1.0, seed: int = 0, members: int | None = None
) -> Card:
    """Train a network on curves simulated from the problem's ranges, and register it for later fits.

    The probes need Q points, but no data. This imports TensorFlow, from the `train` extra. Returns the network's card.
    """
    check_is_problem(problem)
    if members is not None and net != "vae":
        raise InputError(f"members={members!r} needs net='vae'; got net={net!r}.")
    return train_with_budget(problem, net, TrainingBudget.from_arguments(minutes, seed, members=members))


def train_with_budget(problem: Any, net: str, budget: TrainingBudget) -> Card:
    _check_options(net)
    registry.check_writable()
    duration = f"{budget.steps} steps" if budget.steps else f"{budget.seconds:g} s"
    show_progress(f"Training a {net} network for {duration}.")
    return registry.register(*_train_problem(problem, net, budget)).card


def train_network(
    evaluator: Evaluator,
    net: str = "regressor",
    seconds: float = 60.0,
    should_stop: Callable[[], bool] = lambda: False,
    seed: int = 0,
    on_message: Callable[[str], None] = show_progress,
) -> Card:
    """Train during a fit, in a subprocess, so that the fit's process never imports TensorFlow.

    `on_message` receives its progress. Both callbacks run in the calling thread. Afterwards
    `find_seeder` finds the network, even if the registry is not writable. Raises InputError if no network can be
    trained, or if `should_stop` ends the training.
    """
    _check_options(net)
    _check_trainable(evaluator)
    budget = TrainingBudget.from_arguments(seconds / 60, seed)
    card, weights = _train_in_worker(evaluator.problem, net, budget, should_stop, on_message)
    try:
        return registry.register(card, weights).card
    except InputError as error:
        logger.warning("%s The network is used for this run, but not stored.", error)
        in_memory_networks.append(Network(card, Session(weights)))
        return card


def _train_in_worker(
    problem: Any, net: str, budget: TrainingBudget, should_stop: Callable[[], bool], on_message: Callable[[str], None]
) -> tuple[Card, bytes]:
    try:
        serialized_job = cloudpickle.dumps(partial(_train_problem, problem, net, budget))
    except Exception as error:  # A script's own objects can raise any exception.
        raise InputError(f"The problem cannot be pickled for training ({error}). Use `refl1d-ml train`.") from error
    script_directory = Path(getattr(problem, "path", None) or "script").resolve().parent
    try:
        with ExitStack() as stack:
            worker = Worker(partial(_run_job, serialized_job, script_directory), is_forked=False, is_silent=True)
            stack.callback(worker.stop)
            while not should_stop():
                if wait_for_workers([worker], _POLL_INTERVAL):
                    if not isinstance(message := worker.receive(), logging.LogRecord):
                        return message
                    on_message(message.getMessage())
    except (WorkerError, OSError) as error:
        raise InputError(f"Training failed: {error}") from error
    raise InputError("Training was stopped before it finished.")


def _run_job(serialized_job: bytes, script_directory: Path, connection: Connection) -> None:
    """In the worker. Sends the log records, and then the result."""
    sys.path.append(str(script_directory))  # The problem may refer to modules beside its script.
    package_logger = logging.getLogger("refl1d_ml")
    package_logger.addHandler(QueueHandler(SimpleNamespace(put_nowait=connection.send)))
    package_logger.setLevel(logging.INFO)
    connection.send(pickle.loads(serialized_job)())


def _check_options(net: str) -> None:
    if net not in _TRAINABLE_NETS:
        raise InputError(f"net must be one of {', '.join(_TRAINABLE_NETS)} for training; got {net!r}.")
    check_training_dependencies()


def _check_trainable(evaluator: Evaluator) -> None:
    if not evaluator.datasets:
        raise InputError(
            "Training needs refl1d experiments with ordinary residuals, and this problem has none "
            f"({evaluator.fallback_reason}). It can be fitted without a network."
        )


def _train_problem(problem: Any, net: str, budget: TrainingBudget) -> tuple[Card, bytes]:
    evaluator = build_evaluator(problem, needs_data=False)
    _check_trainable(evaluator)
    from refl1d_ml.seeding.regressor.training import train_regressor
    from refl1d_ml.seeding.vae.training import train_vae

    with preserve_parameter_values(problem):
        card, weights = (train_vae if net == "vae" else train_regressor)(evaluator, budget)
    # A unique name, so that a short training never replaces a long one.
    problem_name = clean_name(str(getattr(problem, "name", None) or "model"))
    return replace(card, name=f"{problem_name}-{card.kind}-{hashlib.sha256(weights).hexdigest()[:6]}"), weights
