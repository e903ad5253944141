"""`refl1d-ml vae`: apply a trained VAE ensemble to measured curves."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from refl1d_ml.cli.common import add_script_inputs, format_table
from refl1d_ml.errors import InputError
from refl1d_ml.storage import escape_undecodable

if TYPE_CHECKING:
    from refl1d_ml.seeding.vae.seeder import VaeSeeder


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "vae",
        help="show a trained VAE's predictions, its range check and its plots",
        description="Apply the VAE that `refl1d-ml train model.py --net vae` registered to the script's data.",
    )
    add_script_inputs(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="the directory for the plots")
    parser.set_defaults(run=_run_vae)


def _run_vae(arguments: argparse.Namespace) -> int:
    from refl1d_ml.forward.factory import build_evaluator
    from refl1d_ml.scripts.loader import Script
    from refl1d_ml.seeding.vae.seeder import find_seeder

    script, seeders = Script.read(arguments.script), {}
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
    for input_name in arguments.inputs or [None]:
        name = escape_undecodable(input_name or script.path.name)
        if (seeder := find_seeder(build_evaluator(script.load_problem(input_name, arguments.args)))) is None:
            raise InputError(
                f"No VAE is compatible with {name}. Train one with `refl1d-ml train {arguments.script} --net vae`."
            )
        seeders[name] = seeder
        print(_format_prediction(name, seeder), end="\n\n")
    if arguments.out:
        from refl1d_ml.seeding.vae.plots import save_plots

        print("Wrote", ", ".join(map(str, save_plots(seeders, arguments.out))))
    return 0


def _format_prediction(name: str, seeder: VaeSeeder) -> str:
    space, member_std = seeder.evaluator.space, seeder.member_values.std(axis=0)
    rows = [("parameter", "prediction", "validation error", "member std", "")]
    for index, (label, value) in enumerate(zip(space.labels, seeder.values, strict=True)):
        is_at_bound = min(value - space.low[index], space.high[index] - value) < 1e-9 * space.span[index]
        errors = f"{seeder.ensemble.value_rms[index]:.2g}", f"{member_std[index]:.2g}"
        rows.append((label, f"{value:.4g}", *errors, "at a bound of its range" if is_at_bound else ""))
    lines = [
        f"{name}: {seeder.name}, an ensemble of {len(seeder.member_values)}",
        *seeder.notes,
        format_table(rows),
        f"The reconstruction error exceeds that of {seeder.error_rank:.0%} of the validation curves.",
    ]
    return "\n".join(lines)
