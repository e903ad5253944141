"""The report of a series in browsers, opened from disk while it is rewritten."""

import json
import shutil
import socket
import subprocess

import numpy as np
import pytest
from batch_support import TIMEOUT, kill_on_exit, open_chromium_page, wait_until

from refl1d_ml.plots.series_axis import find_branches, find_undetermined
from refl1d_ml.plots.series_report import ReportLayout, write_series_report

# Without DNS, Firefox reaches no host.
FIREFOX_PREFERENCES = {
    "marionette.port": 0,
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.update.disabledForTesting": True,
    "app.normandy.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "toolkit.telemetry.enabled": False,
}


@pytest.fixture
def write_report(tmp_path):
    def write_rows(row_count, is_live=True):
        """Returns the URL. χ² has a spike in row 30, and the temperature falls after row 20."""
        rows = [
            {
                "file": f"run_{number}.dat",
                "status": "settled",
                "chisq": 9.0 if number == 30 else 1.0,
                "time": 1714557600 + 60 * number,
                "T": 400 - abs(number - 20),
            }
            for number in range(1, row_count + 1)
        ]
        layout = ReportLayout("model.py", [("chisq", None)], ["time", "T"], [], is_live)
        write_series_report(tmp_path / "series.html", layout, ((row, None) for row in rows))
        return (tmp_path / "series.html").as_uri()

    return write_rows


@pytest.fixture(scope="module")
def page():
    with open_chromium_page() as page:
        yield page


def get_panel_point(page, x):
    """The page coordinates of the top of the first panel, at `x` on its axis."""
    box = page.locator("#panels canvas").bounding_box()
    return box["x"] + page.evaluate("x => overviewPlots[0].getX(x)", x), box["y"] + 10


@pytest.mark.slow
def test_newest_row_stays_selected_once_it_is_clicked(page, write_report):
    page.goto(write_report(30))
    assert page.is_checked("#follow")
    page.mouse.click(*get_panel_point(page, 29))
    write_report(32)
    page.get_by_text("32 settled").wait_for()
    assert page.inner_text("#file") == "run_30.dat"
    assert not page.is_checked("#follow")
    page.check("#follow")
    write_report(33)
    page.get_by_text("run_33.dat").wait_for()


@pytest.mark.slow
def test_zoom_selection_and_axis_survive_updates_and_reloads(page, write_report):
    page.goto(write_report(314))
    page.select_option("#axis", "row")
    page.mouse.move(*get_panel_point(page, 100.5))
    page.mouse.down()
    page.mouse.move(*get_panel_point(page, 120.5))
    page.mouse.up()
    page.mouse.click(*get_panel_point(page, 110))
    expected_limits = page.evaluate("overviewPlots[0].xRange")
    assert expected_limits == pytest.approx([100, 121], abs=1.5)
    write_report(316)
    page.get_by_text("316 settled").wait_for()
    for _ in range(2):
        assert page.evaluate("overviewPlots[0].xRange") == expected_limits
        assert (page.inner_text("#file"), page.input_value("#axis")) == ("run_110.dat", "row")
        page.reload()
    page.get_by_text("Show all rows").click()
    assert page.evaluate("overviewPlots[0].xRange[1]") > 316


@pytest.mark.slow
def test_keyboard_input_survives_the_update_of_a_restarted_batch(page, write_report):
    page.goto(write_report(12, is_live=False))
    page.locator("#index").select_text()
    write_report(13)
    page.get_by_text("13 settled. Watching").wait_for()
    page.keyboard.type("3")
    assert (page.input_value("#index"), page.inner_text("#file")) == ("3", "run_3.dat")
    page.focus("#axis")
    page.select_option("#axis", "T")
    page.keyboard.press("ArrowLeft")
    assert (page.input_value("#axis"), page.inner_text("#file")) == ("T", "run_2.dat")


@pytest.fixture
def send_to_firefox(tmp_path):
    """Sends a command in Marionette, Firefox's automation protocol. Playwright needs its own build of Firefox."""
    if not (firefox := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("needs Firefox on the PATH")
    (profile := tmp_path / "profile").mkdir()
    lines = (f'user_pref("{name}", {json.dumps(value)});\n' for name, value in FIREFOX_PREFERENCES.items())
    (profile / "user.js").write_text("".join(lines))
    port_file = profile / "MarionetteActivePort"
    with kill_on_exit(subprocess.Popen([firefox, "--headless", "--marionette", "--profile", profile])) as process:
        wait_until(lambda: process.poll() is not None or (port_file.exists() and port_file.read_text()))
        address = "127.0.0.1", int(port_file.read_text())
        with socket.create_connection(address, TIMEOUT) as connection, connection.makefile("rb") as stream:

            def read_message():
                length = b""
                while (character := stream.read(1)).isdigit():
                    length += character
                return json.loads(stream.read(int(length)))

            def send_command(name, **parameters):
                message = json.dumps([0, 0, f"WebDriver:{name}", parameters])
                connection.sendall(f"{len(message)}:{message}".encode())
                _, _, error, result = read_message()
                assert error is None
                return result.get("value")

            read_message()  # The greeting.
            send_command("NewSession")
            yield send_command


@pytest.mark.slow
def test_report_refreshes_in_firefox(send_to_firefox, write_report):
    def read_text(element_id):
        return send_to_firefox("ExecuteScript", script=f"return document.getElementById('{element_id}').textContent")

    send_to_firefox("Navigate", url=write_report(3))
    assert read_text("file") == "run_3.dat"
    write_report(5)
    wait_until(lambda: read_text("file") == "run_5.dat")
    send_to_firefox("ExecuteScript", script="document.getElementById('axis').focus()")
    left_arrow = [{"type": action, "value": "\ue012"} for action in ("keyDown", "keyUp")]
    send_to_firefox("PerformActions", actions=[{"type": "key", "id": "keyboard", "actions": left_arrow}])
    write_report(6, is_live=False)
    wait_until(lambda: read_text("summary").startswith("6 settled. Written"))
    send_to_firefox("Refresh")
    assert read_text("file") == "run_4.dat"


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ([1, 2, 3, 4, 3, 2, 1], [(0, 3, True), (3, 6, False)]),
        ([np.nan, 30, 30.2, 20, 20.5, 10, np.nan, 20, 30], [(1, 5, False), (5, 8, True)]),
        ([0, 10, 9.5, 20, 30], [(0, 4, True)]),
        ([5, 5], [(0, 1, True)]),
        ([3, 1, 4, 2, 5, 0], []),
        ([np.nan], []),
    ],
)
def test_axis_is_split_where_it_reverses(x, expected):
    assert find_branches(np.array(x, float)) == expected


def test_only_undetermined_values_are_left_out_of_the_limits():
    values, errors = np.array([[100, 101, 102, 103, 900, 900, 104, np.nan], [1, 1, 1, 1, 400, 20, 1, np.nan]])
    assert np.flatnonzero(find_undetermined(values, errors)).tolist() == [4]
