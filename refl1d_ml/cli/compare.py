"""`refl1d-ml compare`: rank model scripts of the same data by their evidence."""

import argparse
import json
from pathlib import Path
from typing import Any

from refl1d_ml.errors import InputError
from refl1d_ml.storage import escape_undecodable


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="rank model scripts by their evidence",
        description="Fit model scripts of the same data, and rank them by their Bayesian evidence.",
        epilog="example: refl1d-ml compare two_layers.py three_layers.py --out comparison",
    )
    parser.add_argument("scripts", nargs="+", type=Path, metavar="model.py")
    parser.add_argument("--args", nargs="*", default=[], metavar="ARG", help="arguments for every script")
    parser.add_argument("--out", type=Path, metavar="DIR", help="for the overlaid profiles and each fit's report")
    parser.add_argument("--error-scale", type=float, metavar="X", help="factor on the error bars (default: unknown)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the search (default: 0)")
    parser.add_argument("--overwrite", action="store_true", help="replace files in DIR that you wrote or edited")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from refl1d_ml.fitting.report import list_report_names, write_report
    from refl1d_ml.scripts.loader import Script, format_input
    from refl1d_ml.selection.comparison import compare_models
    from refl1d_ml.selection.output_directory import prepare_output_directory, write_record
    from refl1d_ml.selection.ranking import COMPARISON_NAMES

    if arguments.error_scale is not None and not 0 < arguments.error_scale < float("inf"):
        raise InputError(f"--error-scale must be a positive number; got {arguments.error_scale}.")
    script_arguments = [text for argument in arguments.args for text in format_input(argument)]
    problems = {
        escape_undecodable(path): Script.read(path).load_problem(None, script_arguments) for path in arguments.scripts
    }
    names = [
        *COMPARISON_NAMES,
        *(name for index in range(len(problems)) for name in list_report_names(f"fit-{index + 1}")),
    ]
    if arguments.out:
        try:
            prepare_output_directory(arguments.out, names, arguments.overwrite)
        except InputError as error:
            raise InputError(str(error).replace("overwrite=True", "--overwrite")) from None
    comparison = compare_models(problems, error_scale=arguments.error_scale, seed=arguments.seed)
    if arguments.out:
        links = {}
        for model in comparison.models:
            assert model.result is not None
            path = arguments.out / f"fit-{list(problems).index(model.name) + 1}.html"
            write_report(model.result, model.name, path.with_suffix(".json"), path)
            links[path.name] = f"The fit of {model.name}"
        comparison.write_report(arguments.out, links)
        write_record(arguments.out, comparison.to_dict(), names)
    print(json.dumps(comparison.to_dict()) if arguments.json else comparison)
    if arguments.out and not arguments.json:
        print(f"\nReport: {arguments.out / 'comparison.html'}")
    return 0
