"""The commands and links in the README and the docs, and the examples that no other test runs."""

import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from refl1d_ml.cli.main import build_parser
from refl1d_ml.plugin.startup import import_bumps_module

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def iter_commands():
    for text in PAGES.values():
        for block in re.findall(r"^```\w*\n(.*?)^```", text.replace("\\\n", " "), re.M | re.S):
            for line in re.findall(r"(?:^|\.venv/bin/)(refl1d(?:-ml)? .*)", block, re.M):
                yield shlex.join(shlex.split(line, comments=True))


COMMANDS = sorted(set(iter_commands()))
# Training, and what needs a trained network, has its own tests with smaller budgets.
RUNNABLE = [command for command in COMMANDS if " examples/" in command and not re.search("train|vae", command)]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_parses(command):
    program, *arguments = shlex.split(command)
    parser = build_parser() if program == "refl1d-ml" else import_bumps_module("cli").build_arg_parser()
    assert parser.parse_args(arguments)


@pytest.mark.slow
@pytest.mark.parametrize("command", RUNNABLE)
def test_commands_on_the_examples_run(command, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    if "tutorial.py" in command:
        subprocess.run([sys.executable, "examples/simulate_film.py"], cwd=tmp_path, check=True)
    program, *arguments = shlex.split(command)
    process = subprocess.run(
        [Path(sysconfig.get_path("scripts"), program), *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert re.search("The search settled|present", process.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"), [("from_python.py", r"Ni thickness +3(19\.9|20\.0)"), ("train_and_fit.py", "regressor")]
)
def test_examples_run(name, expected, tmp_path):
    process = subprocess.run([sys.executable, ROOT / "examples" / name], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert re.search(expected, process.stdout)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (page.parent / target).resolve() if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_tutorial_shows_the_example_script():
    (listing, _) = re.findall(r"```python\n(.*?)```", PAGES[ROOT / "docs" / "tutorial.md"], re.S)
    assert (ROOT / "examples" / "tutorial.py").read_text(encoding="utf-8").endswith(listing)


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^python3 .*pytest.*", PAGES[ROOT / "README.md"], re.M)
    assert command.replace(" && ", "\n") in (ROOT / ".ci" / "run").read_text()
