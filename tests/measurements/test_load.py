"""`load` on columns of text, and its options."""

import copy
import gzip
from functools import partial

import numpy as np
import pytest
from data_files import DQ, DR, FWHM, NAN, Q, R, assert_curve, create_zip, format_rows, load_content
from refl1d.names import Experiment, NeutronProbe, PolarizedQProbe, XrayProbe, air, load4, silicon

from refl1d_ml import InputError, load, with_q_offset

LABELS = "# Q (1/A) R dR dQ (sigma)\n"
WEAK_R = 1e-6 + 1e-9 / Q**2  # a monolayer on null water, mostly background


@pytest.fixture
def load_text(tmp_path):
    return partial(load_content, tmp_path)


IN_NM = format_rows(10 * Q, R, DR, 10 * DQ)
AS_FWHM = format_rows(Q, R, DR, FWHM * DQ)
EQUIVALENT_FILES = {
    "plain": format_rows(),
    "reversed": format_rows(Q[::-1], R[::-1], DR[::-1], DQ[::-1]),
    "windows": "\ufeff" + format_rows().replace("\n", "\r\n"),
    "old mac": format_rows().replace("\n", "\r"),
    "latin-1": ("# Q (1/Å) R dR dQ (1/Å)\n" + format_rows()).encode("latin-1"),
    "empty rows": "\n" + format_rows().replace("\n", "\n \n"),
    "csv": "Q,R,dR,dQ\n,,,\n" + format_rows(separator=","),
    "csv with spaces": format_rows(separator=", "),
    "trailing separators": format_rows(separator=",").replace("\n", ",,\n"),
    "leading separators": "," + format_rows(separator=",").replace("\n", "\n,"),
    "decimal commas": "Q;R;dR;dQ\n" + format_rows(separator=";").replace(".", ","),
    "decimal commas and spaces": format_rows().replace(".", ","),
    "quoted": '"' + format_rows(separator='"|"').replace("\n", '"\n"').replace(".", ",").replace("|", ",")[:-1],
    "uneven tabs": format_rows(separator="\t").replace("\t", "\t\t", 7),
    "full-width": format_rows().replace("1.", "１．"),
    "trailing commas after spaces": format_rows().replace("\n", ",\n"),
    "column of text": "Q,R,dR,dQ,remarks\n" + format_rows(separator=",").replace("\n", ",checked\n"),
    "fortran": format_rows().replace("e", "D"),
    "titles": "2024 run 12 at 300 K\n20\n\nq refl refl_err q_res\n" + format_rows(),
    "comments": "% MATLAB\n# 1 2 3 4\n" + format_rows().replace("\n", " # fine\n", 3) + "End\n",
    "repeated header": "Q R dR dQ\n" + format_rows().replace("\n", "\nQ R dR dQ\n", 1),
    "more columns": format_rows(Q, R, DR, DQ, Q + 4, Q),
    "export": "# Q (1/A) dQ (1/A) R dR theory fresnel\n" + format_rows(Q, DQ, R, DR, Q, Q),
    "index": ",Qz,Reflectivity,sR,sQz\n" + format_rows(np.arange(20), Q, R, DR, DQ, separator=","),
    "empty column": format_rows(NAN, Q, R, DR, DQ, separator=";").replace("nan", ""),
    "nm": "# Q (1/nm) R dR dQ (1/nm)\n" + IN_NM,
    "nm for Q alone": "q[nm^-1]\tR\tdR\tdq\n" + IN_NM,
    "nm after a slash": "q / nm⁻¹,R,dR,dq / nm⁻¹\n" + IN_NM.replace(" ", ","),
    "nm in a row of units": "Q\tR\tdR\tdQ\nnm-1\t\t\tnm-1\n" + IN_NM.replace(" ", "\t"),
    "nm in a statement": "# film of 20 nm, 1 side\n# Q in inverse nanometres\n" + IN_NM,
    "nm in json": '# "columns": ["Qz", "R", "dR", "dQ"]\n# "units": ["1/nm", null, null, "1/nm"]\n' + IN_NM,
    "nm for something else": "# Q scan of film 20nm-1, SLD 2e-4 nm^-2, rate 3 nm/min\n" + format_rows(),
    "mixed units": "Q (1/nm), R, dR, dQ (1/A)\n" + format_rows(10 * Q, R, DR, DQ, separator=","),
    "fwhm": "# Q R dR dQ (FWHM)\n" + AS_FWHM,
    "hwhm in a name": "Q R dR dQ_HWHM\n" + format_rows(Q, R, DR, FWHM / 2 * DQ),
    "hwhm in a statement": "# dQ is the half width at half maximum\n" + format_rows(Q, R, DR, FWHM / 2 * DQ),
    "fwhm in a name": "Q R dR dQ_FWHM\n" + AS_FWHM,
    "fwhm in a statement": "# dR is 1 sigma\n# dQ is a FWHM\n" + AS_FWHM,
    "fwhm of something else": "# beam FWHM 0.1 mm\n# wavelength resolution 1% FWHM\n" + format_rows(),
    "fwhm beside a sigma": "# dR is 1 sigma and dQ is FWHM\n" + AS_FWHM,
    "fwhm before a sigma": "# dQ is FWHM, dR is 1 sigma\n" + AS_FWHM,
    "fwhm, not sigma": "# dQ is the full-width (not sigma)\n" + AS_FWHM,
    "fwhm by column number": "# 4th column: FWHM\n" + AS_FWHM,
    "a simulation first": "# x\tI_simulated\tI\terror(I)\tdx\n" + format_rows(Q, 2 * R, R, DR, DQ, separator="\t"),
    "measured": "q_exp,dq_exp,R_exp,dR_exp\n" + format_rows(Q, DQ, R, DR, separator=","),
    "nm under another name": "x (1/nm),y,dy,dx\n" + IN_NM.replace(" ", ","),
    "a title with a Q": "Film 3 Q scan\n" + format_rows(),
    "a row per quantity": format_rows(*np.transpose([Q, R, DR, DQ])),
    "numbered columns": "0,1,2,3\n" + format_rows(separator=","),
    "nm with underscores": "q_inv_nm R dR dq_per_nm\n" + IN_NM,
    "nm without its power": "Q(nm) R dR dQ(/nm)\n" + IN_NM,
    "a line per column": "# Column 1: Q\n# Column 2: dQ\n# Column 3: R\n# Column 4: dR\n" + format_rows(Q, DQ, R, DR),
    "a remark under the names": "Q R dR dQ\n20nm gold on glass\n" + format_rows(),
    "x dx y dy": "# x dx y dy\n" + format_rows(Q, DQ, R, DR),
    "mantid": "# X , Y , E , DX\n" + format_rows(separator=","),
    "unknown extra column": "Q dQ R dR chi2\n" + format_rows(Q, DQ, R, DR, R),
    "fewer names than columns": "Q(1/nm) R dR\n" + IN_NM,
    "sigma and fwhm": "# errors are 1 sigma, resolution is FWHM\n" + AS_FWHM,
    "relative": "Q R dR/R dQ/Q(%)\n" + format_rows(Q, R, DR / np.abs(R), 100 * DQ / Q),
}


@pytest.mark.parametrize("text", EQUIVALENT_FILES.values(), ids=EQUIVALENT_FILES)
def test_equivalent_files_give_the_same_curve(load_text, caplog, text):
    assert_curve(load_text(text))
    assert all("width convention" in message for message in caplog.messages)


TITLE_TEXT = (
    "Reflectivity reflectivity Q q R vs of at in data low high NM-1 nm nm-1 std sigma FWHM resolution error counts "
    "intensity angle theta fit model Sample: Ni film 300 K 20nm spin up log units scan, is mode 5% (annealed) 1/nm"
)
PLAIN_WORDS = ["sample", "film", "run", "NM-1", "std", "Ni", "vs"]


@pytest.mark.parametrize("column_count", [2, 3, 4])
@pytest.mark.parametrize("separator", [" ", "\t", ","])
def test_prose_has_no_effect(load_text, column_count, separator):
    """Each title has a word that is neither a column name nor part of a statement."""
    rng = np.random.default_rng(column_count)
    rows = format_rows(*(Q, R, DR, DQ)[:column_count], separator=separator)
    expected = load_text(rows)
    for _ in range(60):
        words = [*rng.choice(TITLE_TEXT.split(), rng.choice([1, 2, 3, 3, 6])), rng.choice(PLAIN_WORDS)]
        title = rng.choice(["", "# ", "% "]) + " ".join(rng.permutation(words))
        probe = load_text(f"{title}\n{rows}")
        assert_curve(probe, expected.Q, expected.R, expected.dR, expected.dQ)
        assert probe.assumptions == expected.assumptions, title


@pytest.mark.parametrize(
    "title",
    [
        "# Reflectivity vs Q",
        "# Low Q reflectivity data",
        "# Sample NM-1, Q scan at 300 K",
        "# Sample: Ni std, high resolution mode",
        "# Spin up measurement was repeated",
    ],
)
def test_titles_with_keywords_are_ignored(load_text, title):
    assert_curve(load_text(f"{title}\n{AS_FWHM}", FWHM=True))
    assert_curve(load_text(f"{title}\n{format_rows(Q, R, DR)}", relative_dQ=0.02))


def test_key_value_rows_are_not_column_names(load_text):
    assert_curve(load_text("theta\t0.5\n" + format_rows(Q, R), relative_dR=0.1, relative_dQ=0.02), dR=0.1 * np.abs(R))


def test_unlabelled_dq_is_an_assumption_that_survives_copies(load_text):
    probe = load_text(AS_FWHM)
    for duplicate in probe, copy.deepcopy(probe), with_q_offset(probe):
        assert len(duplicate.assumptions) == 1
        assert "FWHM=True" in duplicate.assumptions[0]
        np.testing.assert_allclose(duplicate.dQ * duplicate.alternative_dQ_factor, DQ)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (LABELS + format_rows(), {}),
        (format_rows(), {"FWHM": False}),
        (AS_FWHM, {"FWHM": True}),
        ("Q R sigma_R dQ\n" + AS_FWHM, {"FWHM": True}),
        ("# dQ is FWHM\n" + AS_FWHM, {"FWHM": True}),
        (IN_NM, {"Q_unit": "1/nm", "FWHM": False}),
        ("# Q in 1/nm\n# Q in 1/A\n" + IN_NM, {"Q_unit": "1/nm", "FWHM": False}),
        (format_rows(Q, R, DR, NAN), {"relative_dQ": 0.02}),
        (format_rows(Q, DQ, Q, R, DR), {"columns": "Q dQ - R dR", "FWHM": False}),
        ("a\tb\tc\td\n" + format_rows(Q, DQ, R, DR, separator="\t"), {"columns": "Q dQ R dR", "FWHM": False}),
        ("Q (1/nm),film 3,dR,dQ (sigma)\n" + IN_NM.replace(" ", ","), {"columns": "Q R dR dQ"}),
    ],
    ids=range(11),
)
def test_labels_and_options_leave_no_assumption(load_text, caplog, text, options):
    probe = load_text(text, **options)
    assert_curve(probe)
    assert probe.assumptions == ()
    assert not hasattr(probe, "alternative_dQ_factor")
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (LABELS + AS_FWHM, {"FWHM": True}),
        ("Q R dR dQ(FWHM)\n" + format_rows(), {"FWHM": False}),
        (LABELS + IN_NM, {"Q_unit": "1/nm"}),
        ("# Q in nm^-1, dQ is 1 sigma\n" + format_rows(), {"Q_unit": "1/A"}),
        ("Q dR R dQ(sigma)\n" + format_rows(), {"columns": "Q R dR dQ"}),
        ("# wavelength: 4.75\n" + LABELS + format_rows(), {"wavelength": 5.0}),
        ("# wavelength: 4.75\n# radiation: neutron\n" + LABELS + format_rows(), {"radiation": "xray"}),
        ("# polarization: ++\n" + LABELS + format_rows(), {"spin": "unpolarized"}),
        ("theta R dR dQ(sigma)\n" + format_rows(), {"axis": "Q"}),
    ],
    ids=range(9),
)
def test_option_overrides_the_file_and_reports_it(load_text, text, options):
    probe = load_text(text, **options)
    assert_curve(probe)
    assert probe.assumptions
    assert all(f"{next(iter(options))}=" in message for message in probe.assumptions)


@pytest.mark.parametrize("options", [{"H": 1}, {"Aguide": 90}, {"radiation": "xray"}, {"FWHM": True}], ids=str)
def test_option_without_effect_is_reported(load_text, caplog, options):
    load_text(format_rows(Q, R, DR), **options)
    assert any(next(iter(options)) in message and "no effect" in message for message in caplog.messages)


def test_options_reach_the_probe(load_text):
    assert_curve(load_text(gzip.compress(format_rows().encode()), "curve.dat.gz"))
    probe = load_text(format_rows(), relative_dR=0.2, relative_dQ=0.05, FWHM=True)
    assert_curve(probe, dR=0.2 * np.abs(R), dQ=0.05 * Q / FWHM)
    probe = load_text(format_rows(), wavelength=1.54, radiation="X-ray", theta_offset=0, background=1e-6, name="film")
    assert_curve(probe)
    assert isinstance(probe, XrayProbe)
    assert (probe.background.name, probe.background.value) == ("background film", 1e-6)
    assert np.isfinite(Experiment(sample=silicon(0, 3) | air, probe=probe).nllf())


@pytest.mark.parametrize(("limits", "rows"), [((0.025, 0.105), slice(2, 10)), ((None, 0.055), slice(5))])
def test_q_range_is_in_inverse_angstroms(load_text, limits, rows):
    assert_curve(load_text(IN_NM, Q_unit="1/nm", Q_range=limits), Q[rows], R[rows], DR[rows], DQ[rows])


@pytest.mark.parametrize("columns", [(Q, R), (Q, R, 0 * R), (Q, R, NAN, NAN)])
def test_missing_uncertainties_are_assumptions(load_text, columns):
    probe = load_text(format_rows(*columns))
    assert_curve(probe, dR=0.1 * np.abs(R), dQ=0.01 * Q / FWHM)
    assert "10% of R" in " ".join(probe.assumptions)
    assert "1% of Q" in " ".join(probe.assumptions)


def test_zero_uncertainty_is_interpolated(load_text):
    probe = load_text(format_rows(Q, R, np.where(np.arange(20) == 5, 0, DR), DQ))
    assert probe.dR[5] == pytest.approx((DR[4] + DR[6]) / 2)


@pytest.mark.parametrize("separator", [" ", ",", "\t"])
@pytest.mark.parametrize("position", [0, 9, 20])
@pytest.mark.parametrize(
    "row",
    [
        *["0.3 nan 1 1", "0.3 1 -1 1", "0.3 inf 1 1", "0.3 #N/A 1 1", "n/a 1 1 1", "Err:502 1 1 1", "0.3 - - -"],
        *["#DIV/0! 1 1 1", "#N/A #N/A #N/A #N/A", "#WERT! 1 1 1", "##### 1 1 1", "0.3 0 0 0.01", "0 0 0 0", "0 1 1 1"],
    ],
)
def test_invalid_row_is_dropped_and_counted(load_text, caplog, separator, position, row):
    lines = format_rows().splitlines()
    lines.insert(position, row)
    probe = load_text("Q R dR dQ\n" + "\n".join(lines).replace(" ", separator), FWHM=False)
    assert_curve(probe)
    assert f"1 of 21 rows were dropped, the first at data row {position + 1}" in caplog.text
    assert not probe.assumptions


@pytest.mark.parametrize("separator", [" ", ",", "\t"])
def test_short_rows_are_dropped_and_counted(load_text, caplog, separator):
    assert_curve(load_text((format_rows() + "0.3  1 1\n0.3 1.2").replace(" ", separator)))
    assert "2 of 22 rows" in caplog.text


def test_empty_bins_are_dropped_before_dr_is_replaced(load_text):
    probe = load_text(format_rows() + "0.3 0 0 0.01\n0.4 0 1e-7 0.01\n", relative_dR=0.1)
    np.testing.assert_allclose(probe.Q, [*Q, 0.4])


def test_row_order_has_no_effect(load_text):
    rng = np.random.default_rng(0)
    table = np.column_stack([Q.round(1) + 0.01, R, DR, DQ])
    expected = load_text(format_rows(*table.T))
    for _ in range(5):
        assert_curve(
            load_text(format_rows(*rng.permutation(table).T)), expected.Q, expected.R, expected.dR, expected.dQ
        )


@pytest.mark.parametrize("names", ["Q R R_fit residual", "Q R_sim lambda time"])
def test_other_quantities_are_not_read_as_uncertainties(load_text, names):
    assert_curve(load_text(f"{names}\n" + format_rows()), dR=0.1 * np.abs(R), dQ=0.01 * Q / FWHM)


def test_short_wavelength_defaults_to_xrays(load_text):
    text = LABELS + format_rows()
    assert isinstance(load_text(text, wavelength=1.54, radiation="neutron"), NeutronProbe)
    assert isinstance(load_text(text, wavelength=4.75), NeutronProbe)
    probe = load_text("# wavelength: 0.071 nm\n" + text)
    assert isinstance(probe, XrayProbe)
    assert "X-rays" in probe.assumptions[0]
    assert probe.L[0] == pytest.approx(0.71)


def test_logarithmic_r_is_converted(load_text):
    rows = format_rows(Q, np.log10(np.abs(R)), DR / np.abs(R) / np.log(10), DQ)
    assert_curve(load_text("Q log10(R) dR dQ\n" + rows), R=np.abs(R))
    assert_curve(load_text(rows, "curve.log"), R=np.abs(R))
    assert_curve(load_text("Q R dR dQ\n" + rows, columns="Q logR dR dQ"), R=np.abs(R))


@pytest.mark.parametrize(
    "header", ["wavelength: 4.75\n# wavelength_resolution: 0.02", "angle: 2\n# angular_resolution: 0.01"]
)
def test_header_geometry_matches_load4(load_text, tmp_path, header):
    actual, expected = load_text(f"# {header}\n" + format_rows()), load4(str(tmp_path / "curve.dat"))
    assert isinstance(actual, NeutronProbe)
    for name in "Q", "dQ", "T", "dT", "L", "dL":
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-9)


def test_repeated_q_is_an_assumption(load_text):
    probe = load_text("# cold\n" + format_rows() + "# hot\n" + format_rows(), FWHM=False)
    assert len(probe.Q) == 40
    assert "repeat" in probe.assumptions[0]


@pytest.mark.parametrize(
    ("up", "down"),
    [('"polarization": "++"', '"polarization": "--"'), ("Spin up", "Spin down"), ("spin: UP_UP", "polarization: dd")],
)
def test_spin_states_in_text(load_text, up, down):
    probe = load_text(f"# {up}\n" + format_rows() + f"# {down}\n" + format_rows(Q, 2 * R, DR, DQ), H=0.5)
    assert isinstance(probe, PolarizedQProbe)
    assert probe.mp is probe.pm is None
    assert probe.H.value == 0.5
    assert_curve(probe.pp)
    assert_curve(probe.mm, R=2 * R)


@pytest.mark.parametrize(("label", "index"), [("--", 0), ("-+", 1), ("+-", 2), ("++", 3), ("+", 3), ("down", 0)])
def test_single_spin_state_keeps_its_cross_section(load_text, label, index):
    for probe in load_text(f"# polarization: {label}\n" + format_rows()), load_text(format_rows(), spin=label):
        assert [component is not None for component in probe.xs] == [other == index for other in range(4)]
        assert_curve(probe)
        probe.background = probe.intensity
        assert probe.xs[index].background is probe.xs[index].intensity


def test_weak_contrast_is_in_inverse_angstroms(load_text):
    probe = load_text(format_rows(3 * Q, WEAK_R, WEAK_R / 30, DQ), FWHM=False)
    assert_curve(probe, 3 * Q, WEAK_R, WEAK_R / 30)
    assert "Q_unit=" in probe.assumptions[0]


def test_large_uncertainties_are_accepted(load_text):
    noise = np.random.default_rng(0).normal(0, DR)  # as in a spin-flip channel without signal
    assert_curve(load_text(format_rows(Q, noise, DR, DQ)), R=noise)
    assert_curve(load_text(format_rows(Q, R, DR, 0 * Q + 0.008)), dQ=0 * Q + 0.008)
    assert_curve(load_text(format_rows(Q, R, DR, 1.95 * Q), relative_dQ=0.02))
    assert_curve(load_text(format_rows(Q, R, DR, 0 * Q + 0.02), columns="Q R dR dQ/Q"))
    assert_curve(load_text(format_rows(Q, R, NAN, DQ)), dR=0.1 * np.abs(R))


PLATEAU = np.minimum(1, (0.02 / Q) ** 4)
REFUSALS = [
    ("", {}, "no rows"),
    ("Q\n1\n2\n", {}, "no rows"),
    (format_rows().encode("utf-16"), {}, "UTF-8"),
    (format_rows(Q, NAN), {}, "20 of 20 rows"),
    (format_rows(Q, 0 * R), {}, "nonzero R"),
    (format_rows(Q, np.log10(np.abs(R))), {}, "log R"),
    (format_rows(np.arange(20) + 100, R), {}, "columns="),
    (format_rows(10 * Q, PLATEAU), {}, "Q_unit=.*axis="),
    (format_rows(4 * Q, PLATEAU**0.25), {}, "Q_unit=.*axis="),
    (format_rows(30 * Q + 0.2, WEAK_R), {}, "Q_unit=.*axis="),
    (format_rows(3 * Q + 0.3, WEAK_R), {}, "Q_unit=.*axis="),
    (format_rows(Q, R, DR, 1.95 * Q), {}, "dQ is 1.95 Q .*relative_dQ="),
    (LABELS + format_rows(Q, R, DR, 0 * Q + 0.04), {}, "too wide.*dQ/Q"),
    (format_rows(Q, R, DR, Q, R, DR), {}, "dQ is 1 Q"),
    (format_rows(Q, PLATEAU, PLATEAU**1.1), {}, "side by side"),
    (format_rows(Q, R, R / 10, R / 100, R / 1000), {}, "side by side"),
    (format_rows(Q, R, DR, 2 * R, DR), {}, "side by side"),
    (format_rows(Q, R, NAN, Q, R, separator=",").replace("nan", ""), {}, "Column 3 has no numbers.*columns="),
    (format_rows(Q, DQ, R, DR), {}, "default order.*columns="),
    ("# momentum signal width noise\n" + format_rows(Q, R, DQ, DR), {}, "default order.*columns="),
    ("a\tb\tc\td\n" + format_rows(separator="\t"), {}, "unknown.*columns="),
    ("Q foo dR bar\n" + format_rows(), {}, "'foo', 'bar' are unknown"),
    ("Q dQ R\n" + format_rows(), {}, "3 names for 4 columns"),
    ("Angle,Intensity\n" + format_rows(Q, R, separator=","), {}, "axis="),
    ("Q R++ dR++ R-- dR--\n" + format_rows(Q, R, DR, R, DR), {}, "side by side"),
    ("# Q in 1/nm\n# Q in 1/A\n" + format_rows(), {}, "two units"),
    ("# # ORSO reflectivity data file\n# columns: [\n" + format_rows(), {}, "not a valid ORSO"),
    (b"\x89HDF\r\n", {}, "not a valid ORSO"),
    ("Q R*Q^4\n" + format_rows(Q, R), {}, "not plain Q or R"),
    ("Q R(%)\n" + format_rows(Q, R), {}, "not plain Q or R"),
    ("logQ logR\n" + format_rows(Q, R), {}, "not plain Q or R"),
    ("# spin up\n0.1 1\n" * 2001, {}, "2000 data sets"),
    ("1 " * 2000, {}, "limit"),
    (b"RAW4.00\0" + bytes(100), {}, "Bruker binary RAW"),
    (b"FI\0\0" + bytes(100), {}, "Rigaku binary RAW"),
    (create_zip({"xl/workbook.xml": ""}), {}, "Excel"),
    (b"PK\3\4", {}, "not a valid zip"),
    ("#S 1 scan\n#L tt  det\n" + format_rows(Q, R), {}, "refl1d-ml reduce"),
    (format_rows(), {"relative_dR": 10}, "relative_dR=10 .*fraction"),
    (format_rows(), {"fwhm": True}, "no option fwhm"),
    (format_rows(), {"theta_offset": 0}, "with_q_offset"),
    (format_rows(), {"data_set": 1}, r"data_set=\[1\] is not in"),
    (format_rows(), {"columns": "Q dR"}, "column of R"),
    (format_rows(), {"columns": "Q R width"}, "does not describe"),
    (format_rows(), {"Q_range": (1, 2)}, "contains no point"),
    (format_rows(), {"Q_range": (0.2, 0.1)}, "Q_range=.* is invalid"),
    (format_rows(), {"wavelength": 1000}, "cannot give Q"),
    (format_rows(), {"beam_width": 0.1, "sample_length": 10}, "applies to angle scans"),
    (format_rows(), {"resolution": "gaussian"}, '"normal" or "uniform"'),
]


@pytest.mark.parametrize(("content", "options", "message"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_errors_name_the_file_and_the_cause(load_text, content, options, message):
    with pytest.raises(InputError, match=f"curve.dat: .*{message}"):
        load_text(content, **options)


def test_missing_and_oversized_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=f"No such file.*relative to .*{tmp_path.name}"):
        load("large.dat")
    with (tmp_path / "large.dat").open("wb") as file:
        file.truncate(1 << 33)
    with pytest.raises(InputError, match="32 MiB"):
        load(tmp_path / "large.dat")
