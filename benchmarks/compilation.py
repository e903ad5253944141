"""The CPU time of the first `refl1d --fit=ml` command, which compiles into an empty numba cache, and of the second."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from common import PROBLEM_DIRECTORY, print_table

COMPILE_REFL1D = "import sys, bumps.fitproblem as f; m = f.load_problem(sys.argv[1]).active_model; m.smooth_profile()"


def time_commands(name: str, source: Path, is_refl1d_compiled: bool) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        directory = shutil.copytree(PROBLEM_DIRECTORY, Path(scratch, "problems"), copy_function=shutil.copyfile)
        variables = {"NUMBA_CACHE_DIR": f"{scratch}/cache", "REFL1D_ML_HOME": scratch, "PYTHONPATH": str(source)}

        def time_python(*arguments: str) -> float:
            options = {"cwd": directory, "env": os.environ | variables, "capture_output": True, "check": True}
            start = os.times()
            subprocess.run([sys.executable, *arguments], **options)
            end = os.times()
            return end.children_user + end.children_system - start.children_user - start.children_system

        if is_refl1d_compiled:
            time_python("-c", COMPILE_REFL1D, f"{name}.py")
        command = "-m", "refl1d", f"{name}.py", "--fit=ml", "--batch", "--seed=1"
        first, second = (time_python(*command, f"--export={scratch}/{run}") for run in ("first", "second"))
    return [f"{seconds:.1f} s" for seconds in (first, second, first - second)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["polymer_film"], help="also try spin_valve and brush")
    parser.add_argument("--baseline", type=Path, help="a checkout of another version, to time as well")
    parser.add_argument("--refl1d-compiled", action="store_true", help="as for a user who has run refl1d before")
    options = parser.parse_args()
    sources = {"This version": Path(__file__).resolve().parents[1], "Baseline": options.baseline}
    rows = [
        [name, label, *time_commands(name, source.resolve(), options.refl1d_compiled)]
        for name in options.names
        for label, source in sources.items()
        if source
    ]
    print_table(["Problem", "", "First command", "Second command", "Compilation"], rows)


if __name__ == "__main__":
    main()
