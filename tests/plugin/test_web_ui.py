"""refl1d's web UI in Chromium. The tests share one server and one page, and each starts by loading its own model."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from bumps.fitproblem import load_problem
from bumps.fitters import load_session
from bumps.parameter import unique

import refl1d_ml

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 90
CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
SCRIPT = """
import numpy as np
from refl1d.names import *

q, shift, experiment_class = np.geomspace(0.008, 0.2, 60), 0, Experiment
sample = SLD("Si", rho=2.07)(0, 3) | SLD("oxide", rho=3.47)(15, 3) | SLD("film", rho=5)(144, 4) | air
{model}
theory = Experiment(sample=sample, probe=QProbe(q + shift, 0 * q, background=1e-7)).reflectivity()[1]
R, dR = np.random.default_rng(0).normal(theory, 0.03 * theory), 0.03 * theory
problem = FitProblem(experiment_class(sample=sample, probe=QProbe(q, 0 * q, R=R, dR=dR, background=1e-7)))
"""
FILM = "sample[2].thickness.range(50, 200)\nsample[2].material.rho.range(3, 7)\n"
# The SLD of `layer.end` is a function, which a deep copy shares with its original.
FUNCTIONAL = """
layer = FunctionalProfile(100, profile={profile}, rho=5, name="film")
layer.rho.range(3, 7)
layer.thickness.range(50, 200)
sample = SLD("Si", rho=2.07)(0, 3) | layer | layer.end(40, 4) | SLD("cap", rho=1)(30, 3) | air
"""
MODELS = {
    "film": FILM,
    "shifted": FILM + "shift = -6e-4",
    "fixed": "",
    "two_minima": "sample[2].thickness.equals(Parameter(12, name='<img src=x> root').range(-20, 20) ** 2)",
    "brush": """
solvent = SLD("solvent", rho=5.66)
solvent.rho.range(5.3, 5.9)
brush = PolymerBrush(polymer=SLD("polymer", rho=1.4), solvent=solvent, base_vf=65, base=40, length=80, power=2, sigma=8)
brush.base.range(10, 70)
sample = SLD("Si", rho=2.07)(0, 3) | brush(200, 0) | solvent
""",
    "slow": FILM + "from helper import SlowExperiment as experiment_class",
    "functional": FUNCTIONAL.format(profile="lambda z, rho: 0 * z + rho"),
    "global": f"import helper\n{FUNCTIONAL.format(profile='helper.draw')}helper.parameter = layer.rho",
}
# A module, because bumps cannot read a session whose history has a class that a script defined.
HELPER_MODULE = """
import threading
from refl1d.experiment import Experiment

def draw(z, rho):
    return 0 * z + parameter.value

class SlowExperiment(Experiment):
    def residuals(self):
        if stop_event := getattr(threading.current_thread(), "fit_abort_event", None):
            stop_event.wait(0.3)
        return 2 * super().residuals()
"""


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class WebUI:
    """The user's actions on the page. `directory` is the server's working directory."""

    def __init__(self, page, directory):
        self.page, self.directory, self.expect = page, directory, pytest.importorskip("playwright.sync_api").expect
        self.expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
        self.panel = page.locator(".tab-content").last
        page.on("dialog", lambda dialog: dialog.accept())
        self.frames = []  # Received from the server.
        page.on("websocket", lambda websocket: websocket.on("framereceived", self.record_frame))

    def record_frame(self, frame):
        if isinstance(frame, str):  # Replies are binary, and events are text.
            self.frames.append(frame)

    def wait_for_event(self, pattern, start_index):
        def is_received():
            self.page.wait_for_timeout(1)  # Playwright dispatches events only during its own calls.
            return any(re.search(pattern, frame) for frame in self.frames[start_index:])

        wait_until(is_received)

    def get_notification(self, title):
        return self.page.get_by_role("alert").filter(has=self.page.get_by_text(title, exact=True))

    def select_tab(self, title):
        self.page.locator(".nav-tabs").get_by_text(title, exact=True).last.click()

    def select_menu_item(self, menu, item):
        self.page.locator("nav.navbar").get_by_text(menu, exact=True).click()
        self.page.get_by_role("button", name=item, exact=True).click()

    def confirm_file_dialog(self, name):
        dialog = self.page.locator("dialog[open]")
        # After an export, the dialog opens in the exported directory.
        dialog.locator(".breadcrumb").get_by_text(self.directory.name, exact=True).click()
        self.expect(dialog.locator(".breadcrumb-item").last).to_have_text(self.directory.name)
        if (self.directory / name).is_file():
            dialog.get_by_title(name, exact=True).click()
        else:
            dialog.locator("#userfilename").focus()  # This changes the selection, so it must precede fill.
            dialog.locator("#userfilename").fill(name)
        dialog.get_by_role("button", name="OK").click()

    def load_model(self, name=None):
        """Load a script of MODELS, or reload the current one."""
        start_index = len(self.frames)
        if name is None:
            self.select_menu_item("File", "Reload Model")
        else:
            self.select_menu_item("File", "Load Problem")
            self.confirm_file_dialog(f"{name}.py")
        self.wait_for_event('"model_loaded"', start_index)

    def start_fit(self, fitter="ml", **options):
        self.page.locator("nav.navbar .badge .btn-light").click()
        self.page.locator(f"#fitOptionsModal input[value={fitter}]").check()
        self.page.get_by_role("button", name="Reset Defaults").click()
        for name, value in options.items():
            self.page.locator(f"#fitter_setting_{name}").fill(str(value))
        self.page.get_by_role("button", name="Save and Start").click()

    def run_fit(self, fitter="ml", **options):
        start_index = len(self.frames)
        self.start_fit(fitter, **options)
        self.wait_for_event("Done with chisq", start_index)

    def edit_cell(self, tab, label, column, text=None):
        """Click into an editable cell, type `text` if it is given, and leave the cell."""
        self.select_tab(tab)
        cell = self.panel.locator("tr", has_text=label).locator("[contenteditable=true]").nth(column)
        cell.click()
        if text is not None:
            cell.fill(text)
        cell.blur()

    def toggle_parameter(self, label):
        start_index = len(self.frames)
        self.select_tab("Parameters")
        self.panel.locator("tr", has_text=label).get_by_role("checkbox").click()
        self.wait_for_event('"updated_parameters"', start_index)

    def load_history_entry(self, label):
        start_index = len(self.frames)
        self.select_tab("History")
        self.panel.locator("tr", has_text=label).first.get_by_role("button", name="Load").click()
        self.wait_for_event('"updated_model"', start_index)

    def start_slow_fit(self):
        self.load_model("slow")
        self.start_fit()
        self.expect(self.get_notification("ML fit in progress")).to_contain_text("refl1d's evaluator")

    def show_plot(self, title):
        self.select_tab("Custom")
        self.panel.locator("#plot_select").select_option(label=f"0: {title}")
        return self.expect(self.panel)

    def export_results(self, name):
        """Return the exported result, if any, and the text of its report."""
        start_index = len(self.frames)
        self.select_menu_item("File", "Export Results")
        self.confirm_file_dialog(name)
        self.wait_for_event(r'"cancel_notification","[0-9a-f-]{36}"', start_index)  # That of "Export started".
        for path in (self.directory / name).glob("*-ml.json"):
            return json.loads(path.read_text()), path.with_suffix(".html").read_text(encoding="utf-8")
        return None, ""

    def open_report(self, path):
        page = self.page.context.browser.new_page()
        page.goto((self.directory / path).as_uri())
        return page

    def save_and_reopen_session(self, name):
        self.select_menu_item("Session", "Save Session As")
        self.confirm_file_dialog(name)
        wait_until((self.directory / name).exists)
        self.load_model("fixed")
        start_index = len(self.frames)
        self.select_menu_item("Session", "Open Session")
        self.confirm_file_dialog(name)
        self.wait_for_event('"model_loaded"', start_index)


@pytest.fixture(scope="module")
def web_ui(tmp_path_factory):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("needs Chromium on the PATH")
    directory = tmp_path_factory.mktemp("web_ui")
    for name, model in MODELS.items():
        (directory / f"{name}.py").write_text(SCRIPT.format(model=model))
    (directory / "helper.py").write_text(HELPER_MODULE)
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    command = [sys.executable, "-m", "refl1d", "fixed.py", "--headless", f"--port={port}", "--parallel=1"]
    environment = {**os.environ, "REFL1D_ML_HOME": str(directory / "registry")}
    with subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            with playwright.sync_playwright() as driver:
                browser = driver.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
                interface = WebUI(browser.new_page(viewport={"width": 1500, "height": 900}), directory)
                interface.page.set_default_timeout(1000 * TIMEOUT_SECONDS)
                wait_until(lambda: is_listening(port))
                interface.page.goto(f"http://127.0.0.1:{port}/")
                interface.wait_for_event("probe", 0)  # The upgrade from polling to a WebSocket.
                # The left panel would redraw the data after every change.
                interface.select_menu_item("Layout", "full")
                interface.select_tab("History")  # By default, ten loaded models displace every fit from it.
                interface.panel.locator("input[type=number]").fill("100")
                yield interface
        finally:
            server.kill()


@pytest.fixture
def ui(web_ui, tmp_path):
    web_ui.select_tab("Log")
    yield web_ui
    web_ui.page.screenshot(path=tmp_path / "page.png")
    web_ui.page.keyboard.press("Escape")  # Closes a dialog that a failed test left open.


def test_diagnostics_solutions_and_samples_are_shown_and_saved(ui, monkeypatch):
    ui.load_model("two_minima")
    ui.run_fit(ml_samples=1000, ml_error_scale=2)
    result, _ = ui.export_results("two_minima")
    assert result["error_scale"] == 2
    (message,) = (entry["message"] for entry in result["diagnostics"] if entry["code"] == "multimodal")
    ui.expect(ui.get_notification("Check the ML fit")).to_contain_text(message)
    ui.show_plot("ML parameters").to_contain_text(message)
    ui.show_plot("ML parameters").to_contain_text("<img src=x> root")

    ui.save_and_reopen_session("two_minima.h5")
    ui.select_tab("Uncertainty")
    ui.show_plot("ML solutions").to_contain_text(message[:40])
    ui.expect(ui.panel.locator(".legend .traces")).to_have_count(2)
    monkeypatch.syspath_prepend(ui.directory)
    fit = load_session(ui.directory / "two_minima.h5").fitting
    assert fit.method == "ml"
    assert fit.fit_state.Nsamples >= 1000
    assert fit.options["ml_result"]["x"] == result["x"]


def test_long_fit_shows_progress_and_can_be_stopped(ui):
    ui.start_slow_fit()
    ui.page.get_by_text("Fitting: ml step").wait_for()
    ui.page.get_by_role("button", name="Stop").click()
    ui.expect(ui.get_notification("Check the ML fit")).to_contain_text("stopped")
    ui.expect(ui.get_notification("ML fit in progress")).to_have_count(0)


def test_edit_during_a_fit_is_refused(ui):
    ui.start_slow_fit()
    ui.toggle_parameter("film rho")
    ui.expect(ui.get_notification("The edit was not applied")).to_contain_text("Press Stop")
    ui.expect(ui.panel.locator("tr", has_text="film rho").get_by_role("checkbox")).to_be_checked()
    ui.page.get_by_role("button", name="Stop").click()
    ui.expect(ui.get_notification("Check the ML fit")).to_contain_text("stopped")
    result, _ = ui.export_results("refused")
    assert result["labels"] == ["film rho", "film thickness"]
    assert not result["out_of_date"]
    np.testing.assert_allclose(np.loadtxt(ui.directory / "refused/slow.par", usecols=2), result["x"])


def test_model_that_is_loaded_during_a_fit_stays(ui):
    ui.start_slow_fit()
    ui.load_model("two_minima")
    ui.expect(ui.page.get_by_role("button", name="Stop")).to_have_count(0)
    assert ui.export_results("replaced") == (None, "")
    assert "root" in (ui.directory / "replaced/two_minima.par").read_text()


def test_history_entry_with_a_function_is_fitted_as_its_own_model(ui):
    ui.load_model("functional")
    ui.edit_cell("Summary", "film rho", 0, "3.2")
    ui.edit_cell("Summary", "film thickness", 0, "60")
    ui.load_history_entry("Loaded model: functional")
    start_index = len(ui.frames)
    ui.run_fit()
    ui.wait_for_event(r'"active_fit".*"step":[1-9]', start_index)
    result, _ = ui.export_results("history")
    assert result["x"] == pytest.approx([5, 100], rel=0.01)
    assert not result["out_of_date"]
    problem = load_problem(ui.directory / "functional.py")
    assert result["nllf"] == pytest.approx(problem.nllf(result["x"]))


def test_model_that_reads_a_module_shows_progress_and_is_refused_from_the_history(ui):
    ui.load_model("global")
    start_index = len(ui.frames)
    ui.run_fit()
    ui.wait_for_event(r'"active_fit".*"step":[1-9]', start_index)
    assert ui.export_results("global")[0]["x"] == pytest.approx([5, 100], rel=0.01)
    ui.load_history_entry("Loaded model: global")
    ui.start_fit()
    ui.expect(ui.get_notification("The ML fit did not start")).to_contain_text("Load the model script again")


def test_saved_and_applied_parameters_keep_the_result_current(ui):
    ui.load_model("film")
    ui.run_fit()
    ui.select_menu_item("File", "Save Parameters")
    ui.confirm_file_dialog("saved.par")
    wait_until((ui.directory / "saved.par").exists)
    start_index = len(ui.frames)
    ui.select_menu_item("File", "Apply Parameters")
    ui.confirm_file_dialog("saved.par")
    ui.wait_for_event("Applied parameters", start_index)
    assert not ui.export_results("applied")[0]["out_of_date"]


def test_edit_after_fit_marks_the_unchanged_result_as_out_of_date(ui):
    ui.load_model("film")
    ui.run_fit()
    expected_result, report = ui.export_results("edited")
    assert "out of date" not in report.lower()
    ui.show_plot("ML solutions").to_contain_text(f"χ² {expected_result['chisq']:.5g}")
    get_profile = "plot => plot.data[0].x"
    expected_profile = ui.panel.locator(".js-plotly-plot").evaluate(get_profile)

    ui.edit_cell("Parameters", "oxide thickness", 0, "60")
    ui.show_plot("ML solutions").to_contain_text("Out of date")
    assert ui.panel.locator(".js-plotly-plot").evaluate(get_profile) == expected_profile
    # bumps discards its own record of a fit when a parameter is fixed.
    ui.toggle_parameter("film rho")
    result, report = ui.export_results("edited")
    assert result == expected_result | {"out_of_date": True}
    assert "Out of date" in report
    ui.expect(ui.get_notification("Export")).to_contain_text("The model has changed")


def test_clicking_into_a_cell_keeps_the_report(ui):
    ui.load_model("film")
    ui.run_fit()
    expected_result, _ = ui.export_results("clicked")
    for column in range(3):  # Value, Min and Max.
        ui.edit_cell("Summary", "film thickness", column)
    result, report = ui.export_results("clicked")
    assert result == expected_result
    assert not result["out_of_date"]

    ui.load_model()
    assert ui.export_results("clicked") == (None, "")
    ui.expect(ui.get_notification("Export")).to_contain_text("film-ml-previous.html")
    assert (ui.directory / "clicked/film-ml-previous.html").read_text(encoding="utf-8") == report


def test_custom_tab_shows_the_solutions_or_a_hint(ui):
    def expect_solutions():
        ui.show_plot("ML solutions").not_to_contain_text("There is no ML fit")
        ui.expect(ui.panel.locator(".legend .traces")).to_have_count(1)

    ui.load_model("film")
    ui.run_fit()
    expect_solutions()
    ui.load_model()
    ui.expect(ui.panel).to_contain_text("choose ML global search")
    ui.run_fit()
    expect_solutions()
    ui.run_fit("lm")
    ui.expect(ui.panel).to_contain_text("choose ML global search")
    ui.select_tab("History")
    ui.expect(ui.panel).to_contain_text("Fit complete: lm")
    ui.load_history_entry("Fit complete: ml")
    expect_solutions()


def test_invalid_start_is_explained_in_the_terms_of_the_ui(ui):
    notification = ui.expect(ui.get_notification("The ML fit did not start"))
    ui.load_model("fixed")
    ui.start_fit()
    notification.to_contain_text('no free parameter. Tick "Fit?"')
    ui.toggle_parameter("film rho")
    ui.start_fit()
    notification.to_contain_text('"film rho" needs a finite range, but its Min is -inf and its Max is inf')
    ui.edit_cell("Summary", "film rho", 1, "3")
    ui.edit_cell("Summary", "film rho", 2, "7")
    ui.start_fit(ml_samples=-5)
    notification.to_contain_text('"posterior samples" must be an integer of at least 0; got -5')
    ui.run_fit()
    notification.to_have_count(0)


def test_reopened_session_with_a_split_parameter_keeps_its_model_and_result(ui):
    ui.load_model("brush")
    ui.run_fit()
    expected_result, _ = ui.export_results("brush_before")
    ui.save_and_reopen_session("brush.h5")
    ui.expect(ui.get_notification("Stored model")).to_contain_text(re.compile("serializer has split .* solvent rho"))
    result, report = ui.export_results("brush_after")
    assert result == expected_result
    assert "out of date" not in report.lower()
    ui.run_fit()
    result, _ = ui.export_results("brush_refit")
    assert result["labels"] == expected_result["labels"]
    assert result["chisq"] == pytest.approx(expected_result["chisq"], rel=1e-3)


def test_q_shift_in_the_report_is_the_minimum_of_its_plot(ui):
    ui.load_model("shifted")
    ui.run_fit()
    result, _ = ui.export_results("shifted")
    with ui.open_report("shifted/shifted-ml.html") as report:
        shift = float(re.search(r"measured Q (\S+) Å⁻¹", report.locator("body").inner_text())[1])
        assert shift == pytest.approx(-6e-4, abs=1e-4)
        report.goto(report.get_by_alt_text("χ² against the shift").get_attribute("src"))
        # The blue curve, and the dashed line that marks the shift. The y axis of an SVG points down.
        paths = [report.locator(f"path[style*='{style}']").get_attribute("d") for style in ("#1f77b4", "dasharray")]
    curve, marker = (np.array(re.findall(r"(-?[\d.]+) (-?[\d.]+)", path), float) for path in paths)
    assert curve[curve[:, 1].argmax(), 0] == pytest.approx(marker[0, 0], abs=2)
    shifts, chisqs = result["q_scan"]
    assert shifts[np.argmin(chisqs)] == pytest.approx(shift, rel=0.01)


def test_instructions_in_the_report_repeat_a_fit_of_an_edited_model(ui):
    ui.load_model("film")
    ui.edit_cell("Parameters", "oxide thickness", 0, "22.5")
    ui.edit_cell("Summary", "film rho", 2, "4.9")
    ui.run_fit()
    expected_result, _ = ui.export_results("repeated")
    with ui.open_report("repeated/film-ml.html") as report:
        call = report.locator("code", has_text="refl1d_ml.fit(").inner_text()
        rows = report.locator("table", has_text="fixed at").locator("tr").all_inner_texts()[1:]
    settings = dict(row.split("\t") for row in rows)
    assert (settings["oxide thickness"], settings["film rho"]) == ("fixed at 22.5", "uniform, 3 to 4.9")

    problem = load_problem(ui.directory / "film.py")
    for parameter in unique(problem.model_parameters()):
        match settings.get(parameter.name, "").split():
            case "fixed", "at", value:
                parameter.value = float(value)
            case "uniform,", low, "to", high:
                parameter.range(float(low), float(high))
    problem.model_reset()
    result = eval(call, {"refl1d_ml": refl1d_ml, "problem": problem})
    np.testing.assert_allclose(result.x, expected_result["x"], rtol=1e-5)
    np.testing.assert_allclose(result.stderr, expected_result["stderr"], rtol=1e-3)
