"""`refl1d-ml fit`: from a bare curve to a fitted model and its script."""

import argparse
import ast
import json
import re
from inspect import signature
from pathlib import Path
from typing import Any

from refl1d_ml.errors import InputError

_FLAGS = {name: f"--{name}" for name in ("substrate", "ambient", "radiation", "layers", "spin")} | {
    "known_layers": "--known"
}


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "fit",
        help="fit a curve without a script, and write one",
        description="Fit slab models with each number of layers, choose one by its evidence, and write it as "
        "DIR/model.py beside the reports. A MATERIAL is a formula (Si), a formula with a density in g/cm3 (SiO2@2.2), "
        "or an SLD in 1e-6/A^2.",
        epilog="example: refl1d-ml fit d2o.ort h2o.ort --substrate Si --ambient D2O --ambient H2O --out results",
    )
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="a curve, or contrasts of one sample")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for model.py and the reports")
    parser.add_argument("--substrate", action="append", metavar="MATERIAL", help="required unless the file states it")
    parser.add_argument(
        "--ambient",
        action="append",
        metavar="MATERIAL",
        help="once, or once for each file; 'water' is any mixture of H2O and D2O (default: as in the file, or air)",
    )
    parser.add_argument("--radiation", choices=["neutron", "xray"], help="default: as in the file, or from the curve")
    parser.add_argument(
        "--spin", action="append", metavar="STATE", help="up or down, once for each file that does not say"
    )
    parser.add_argument(
        "--layers", type=_parse_layers, default=(0, 5), metavar="MIN:MAX", help="unknown layers to try (default: 0:5)"
    )
    parser.add_argument(
        "--known",
        type=_parse_known_layer,
        action="append",
        default=[],
        metavar="MATERIAL:THICKNESS",
        help="a known layer with its thickness in angstroms, such as SiO2:15; repeat from the substrate up",
    )
    parser.add_argument(
        "--load",
        type=_parse_load_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an option of refl1d_ml.load, such as FWHM=True, axis=2theta or Q_range=0.01,0.3; may be repeated",
    )
    parser.add_argument("--samples", type=int, default=0, metavar="N", help="posterior samples of the chosen model")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the search (default: 0)")
    parser.add_argument("--overwrite", action="store_true", help="replace files in DIR that you wrote or edited")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(run=run)


def _parse_layers(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d{1,3}(:\d{1,3})?", text):
        raise argparse.ArgumentTypeError(f"expected a number or MIN:MAX, such as 2 or 0:5; got {text!r}")
    return tuple(map(int, text.split(":")))


def _parse_known_layer(text: str) -> tuple[str, float]:
    material, _, thickness = text.rpartition(":")
    try:
        return material, float(thickness)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected MATERIAL:THICKNESS, such as SiO2:15; got {text!r}") from None


def _parse_load_option(text: str) -> tuple[str, Any]:
    name, separator, value = text.partition("=")
    if not separator or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as FWHM=True; got {text!r}")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except ValueError, SyntaxError:
        return name, value


def run(arguments: argparse.Namespace) -> int:
    from refl1d_ml.selection.builder import build_model
    from refl1d_ml.selection.built_model import FILE_NAMES
    from refl1d_ml.selection.output_directory import prepare_output_directory

    load_options = dict(arguments.load)
    spin = load_options.pop("spin", arguments.spin)
    if duplicates := load_options.keys() & signature(build_model).parameters.keys():
        raise InputError(f"--load does not take {min(duplicates)}. See refl1d-ml fit --help.")
    try:
        prepare_output_directory(arguments.out, FILE_NAMES, arguments.overwrite)
        model = build_model(
            arguments.files,
            arguments.substrate,
            ambient=arguments.ambient,
            radiation=arguments.radiation,
            layers=arguments.layers,
            known_layers=arguments.known,
            spin=spin,
            samples=arguments.samples,
            seed=arguments.seed,
            **load_options,
        )
        script_path = model.save(arguments.out, arguments.overwrite)
    except InputError as error:
        raise InputError(_use_flag_names(str(error))) from None
    if arguments.json:
        print(json.dumps(model.to_dict() | {"script": str(script_path)}))
    else:
        print(f"{_use_flag_names(str(model))}\n\nScript: {script_path}\nReport: {arguments.out / 'comparison.html'}")
    return 0


def _use_flag_names(message: str) -> str:
    """Replace the names of the arguments of `build_model` and `load` by this command's flags."""
    from refl1d_ml.measurements.load import load

    def format_flag(match: re.Match[str]) -> str:
        name, value_start = match.groups()
        return _FLAGS[name] + " " * bool(value_start) if name in _FLAGS else f"--load {name}="

    names = "|".join([*_FLAGS, *signature(load).parameters])
    return re.sub(rf"\b({names})=(?=([^\s.,]?))", format_flag, message).replace("overwrite=True", "--overwrite")
