"""`load` on ORSO files and the files of reduction programs."""

import numpy as np
import pytest
from data_files import (
    DQ,
    DR,
    FWHM,
    WAVELENGTH,
    Q,
    R,
    assert_curve,
    compute_xray_reflectivity,
    format_rows,
    load_content,
)
from orsopy import fileio
from orsopy.fileio.base import ErrorValue
from refl1d.names import SLD, Experiment, NeutronProbe, ProbeSet, QProbe, XrayProbe, air, load4

from refl1d_ml import InputError, load


def create_orso_dataset(name, polarization="unpolarized", scale=1, wavelength=None, angle=None, rows=slice(None), **dq):
    info = fileio.Orso.empty()
    info.data_set = name
    info.data_source.experiment.probe = "x-ray" if wavelength else "neutron"
    angle = fileio.Value(angle, "deg") if angle else fileio.ValueRange(0, 2, "deg")
    settings = fileio.InstrumentSettings(angle, wavelength or fileio.ValueRange(2, 9, "angstrom"), polarization)
    info.data_source.measurement.instrument_settings = settings
    errors = [fileio.ErrorColumn("R", value_is="FWHM"), fileio.ErrorColumn("Qz", **{"value_is": "FWHM"} | dq)]
    info.columns = [fileio.Column("Qz", "1/nm"), fileio.Column("R"), *errors]
    return fileio.OrsoDataset(info, np.column_stack([10 * Q, scale * R, FWHM * DR, 10 * FWHM * DQ])[rows])


@pytest.fixture(params=["ort", "orb"])
def load_orso(request, tmp_path):
    def load_datasets(*datasets, **options):
        file = str(tmp_path / f"curve.{request.param}")
        (fileio.save_orso if request.param == "ort" else fileio.save_nexus)(list(datasets), file)
        return load(file, **options)

    return load_datasets


def test_orso_units_and_widths(load_orso):
    for options in {}, {"FWHM": True}:
        probe = load_orso(create_orso_dataset("a"), **options)
        assert_curve(probe)
        assert probe.assumptions == ()
    for error in None, ErrorValue(0.001, value_is="FWHM"):
        probe = load_orso(create_orso_dataset("a", wavelength=fileio.Value(0.154, "nm", error)))
        assert_curve(probe)
        assert isinstance(probe, XrayProbe)
        assert (probe.L[0], probe.dL[0]) == pytest.approx((1.54, 0.01 * bool(error)))


def test_orso_without_width_convention(load_orso):
    dataset = create_orso_dataset("a", value_is=None)
    assert_curve(load_orso(dataset, FWHM=True))
    assert load_orso(dataset).alternative_dQ_factor == pytest.approx(1 / FWHM)


def test_orso_resolution_distributions(load_orso):
    probe = load_orso(create_orso_dataset("a", distribution="uniform"))
    assert_curve(probe, dQ=DQ * FWHM / np.sqrt(12))
    assert probe.resolution == "uniform"
    probe = load_orso(create_orso_dataset("a", distribution="lorentzian"))
    assert_curve(probe)
    assert probe.resolution == "normal"
    assert "Lorentzian" in probe.assumptions[0]


@pytest.mark.parametrize("line_end", ["\r", "\r\n", "\n\n"])
def test_orso_text_with_title_and_other_line_ends(tmp_path, line_end):
    fileio.save_orso([create_orso_dataset("a")], str(tmp_path / "clean.ort"))
    assert_curve(
        load_content(tmp_path, "\ufeffMy film\n" + (tmp_path / "clean.ort").read_text().replace("\n", line_end))
    )


def test_orso_cross_section_order(load_orso):
    spins = ["mm", "mp", "pm", "pp"]
    probe = load_orso(*(create_orso_dataset(spin, spin, index + 1) for index, spin in enumerate(spins)))
    for index, component in enumerate(probe.xs):
        assert_curve(component, R=(index + 1) * R)


def test_orso_unpolarized_data_sets(load_orso):
    datasets = create_orso_dataset("cold"), create_orso_dataset("hot", scale=2)
    probe = load_orso(*datasets)
    assert isinstance(probe, ProbeSet)
    assert "0 (cold), 1 (hot)" in probe.probes[1].assumptions[0]
    assert_curve(probe.probes[1], R=2 * R)
    assert_curve(load_orso(*datasets, data_set="hot"), R=2 * R)


def test_orso_angles_and_spin_states_give_one_polarized_probe(load_orso):
    datasets = [
        create_orso_dataset(f"{angle} {spin}", spin, scale, angle=angle, rows=rows)
        for angle, rows in [(2.1, slice(8, None)), (0.6, slice(8))]
        for spin, scale in [("pp", 1), ("mm", 2)]
    ]
    probe = load_orso(*datasets)
    assert_curve(probe.pp)
    assert_curve(probe.mm, R=2 * R)
    np.testing.assert_allclose(probe.mm.T, [0.6] * 8 + [2.1] * 12)
    assert probe.pp.assumptions == ()
    assert len(load_orso(*datasets, Q_range=(None, 0.055)).pp.Q) == 5


def test_orso_analyzer_states_are_not_merged(load_orso):
    probe = load_orso(create_orso_dataset("a", "op"), create_orso_dataset("b", "om", 2))
    assert_curve(probe.pp)
    assert_curve(probe.mm, R=2 * R)
    assert "spin flip" in probe.mm.assumptions[0]


@pytest.mark.parametrize(
    ("spins", "message"), [(["po", "mo", "po"], "twice"), (["po", "op"], "different measurements")]
)
def test_orso_conflicting_spin_states_are_refused(load_orso, spins, message):
    with pytest.raises(InputError, match=f"{message}.*data_set="):
        load_orso(*(create_orso_dataset(f"set {index}", spin) for index, spin in enumerate(spins)))


@pytest.mark.parametrize("stated", ["po", "unpolarized"])
@pytest.mark.parametrize(
    "names", [("Stitched po", "Stitched mo"), ("spin_up", "spin_down"), ("5 K (++)", "5 K (--)"), ("a +", "a -")]
)
def test_orso_spin_states_from_names(load_orso, stated, names):
    datasets = create_orso_dataset(names[0], stated), create_orso_dataset(names[1], stated, 2)
    for options in {}, {"data_set": [0, 1]}:
        probe = load_orso(*datasets, **options)
        assert_curve(probe.pp)
        assert_curve(probe.mm, R=2 * R)
    assert "from the name" in load_orso(*datasets, data_set=1).mm.assumptions[0]
    with pytest.raises(InputError, match="the file has several"):
        load_orso(*datasets, spin="++")


@pytest.mark.parametrize("names", [("ramp up", "ramp down"), ("5 mm", "10 mm"), ("Si + Ni", "Si - bare"), ("p", "d")])
def test_orso_other_names_give_no_spin_state(load_orso, names):
    assert isinstance(load_orso(*map(create_orso_dataset, names)), ProbeSet)


def test_orso_stitched_set_and_its_parts_are_counted_once(load_orso):
    def create_datasets(name, spin="unpolarized", suffix="", scale=1):
        parts = {"0.5": slice(9), "1.2": slice(6, None), name: slice(None)}
        return [create_orso_dataset(key + suffix, spin, scale, rows=rows) for key, rows in parts.items()]

    assert_curve(load_orso(*create_datasets("Stitched")))
    probe = load_orso(*create_datasets("Stitched", "po", " po"), *create_datasets("Stitched", "po", " mo", 2))
    assert_curve(probe.pp)
    assert_curve(probe.mm, R=2 * R)
    for spin in "unpolarized", "po":
        with pytest.raises(InputError, match=r"covers its parts.*data_set="):
            load_orso(*create_datasets("all", spin))
    assert len(load_orso(*create_datasets("all")[:2]).Q) == 23


def test_column_options_are_refused_for_orso(load_orso):
    for options in {"columns": "Q R"}, {"axis": "theta"}:
        with pytest.raises(InputError, match=f"{next(iter(options))}=.* applies to"):
            load_orso(create_orso_dataset("a"), **options)


@pytest.mark.parametrize(
    "header",
    [
        "MFT\nInstrument: D17\nTitle: 50% D2O std\nNumber of data points: 20\n\n  q  refl  refl_err  q_res\n",
        " Direct beam 1:  1001\n Reflect beam 1:  1002\n Lambda Range: 2.2, 19\n\n\tq\t   refl\t\trefl err\tq res\n",
    ],
)
def test_cosmos_dq_is_a_fwhm(tmp_path, header):
    probe = load_content(tmp_path, header + format_rows(Q, R, DR, FWHM * DQ))
    assert_curve(probe)
    assert probe.assumptions == ()


def test_ansto_xml(tmp_path):
    arrays = {'Qz units="1/A"': Q, "R": R, 'dR type="SD"': DR, 'dQz type="FWHM"': FWHM * DQ}
    body = "".join(f"<{tag}>{format_rows(values)}</{tag.split()[0]}>" for tag, values in arrays.items())
    text = f'<?xml version="1.0"?><REFroot><REFentry><REFdata spin="UNPOLARISED">{body}</REFdata></REFentry></REFroot>'
    probe = load_content(tmp_path, text)
    assert_curve(probe)
    assert probe.assumptions == ()
    with pytest.raises(InputError, match="not a valid ANSTO XML"):
        load_content(tmp_path, text[:-100])
    with pytest.raises(InputError, match="not a valid ANSTO XML"):
        load_content(tmp_path, text.replace("\n", "; "))


@pytest.mark.parametrize(("method", "options"), [("save_xml", {}), ("save", {"FWHM": True})])
def test_files_that_refnx_writes(tmp_path, method, options):
    dataset = pytest.importorskip("refnx.dataset").ReflectDataset((Q, R, DR, FWHM * DQ))
    getattr(dataset, method)(str(tmp_path / "curve"))
    probe = load(tmp_path / "curve", **options)
    assert_curve(probe)
    assert probe.assumptions == ()


def test_file_that_refl1d_writes(tmp_path):
    Experiment(sample=SLD(rho=2)(0, 3) | air, probe=QProbe(Q, DQ, R=R, dR=DR)).save_refl(str(tmp_path / "curve"))
    probe = load(tmp_path / "curve-refl.dat")
    assert_curve(probe)
    assert probe.assumptions == ()


@pytest.mark.parametrize("has_theta", [False, True])
def test_nicos_scan_is_read_as_the_refusal_advises(tmp_path, has_theta):
    theta = np.linspace(0, 2, 41)
    expected, seconds = compute_xray_reflectivity(theta[1:]), np.where(theta > 1, 10, 1)
    text = "### NICOS data file\n### Scan data\n# ctt\t" + "th\t" * has_theta + ";\ttimer\troi1\tfile1\n"
    text += "# deg\t" + "deg\t" * has_theta + ";\ts\tcts\t-\n"
    for angle, time, r in zip(theta, seconds, [1, *expected], strict=True):
        text += f"{2 * angle}\t" + f"{angle}\t" * has_theta + f";\t{time}\t{1e12 * r * time:.0f}\tframe.raw\n"
    with pytest.raises(InputError, match=r'has no numbers.*"2theta - timer counts"'):
        load_content(tmp_path, text)
    probe = load_content(tmp_path, text, columns=f"2theta {'- ' * has_theta}- timer counts", wavelength=WAVELENGTH)
    np.testing.assert_allclose(probe.R, expected, rtol=1e-3)


@pytest.mark.parametrize(("label", "name"), [("+", "pp"), ("-", "mm"), ("+-", "pm"), ("x", None)])
def test_quicknxs_spin_and_angle(tmp_path, label, name):
    header = f"# Datafile created by QuickNXS 0.9.62\n# Extracted states: {label}\n# [Data]\n"
    header += "# Qz [Å⁻¹]  \tR [a.u.]  \tdR [a.u.]  \tdQz [Å⁻¹]  \tαi [rad]  \n"
    probe = load_content(tmp_path, header + format_rows(Q, R, DR, DQ, 0 * Q + 0.01, separator="\t"))
    component = getattr(probe, name) if name else probe
    assert isinstance(component, NeutronProbe)
    assert_curve(component)
    np.testing.assert_allclose(component.T, np.degrees(0.01))


def test_quicknxs_unknown_spin_label_is_an_assumption(tmp_path):
    text = "# Datafile created by QuickNXS 2.0.0\n# Extracted states: Off_Off\n" + format_rows()
    assert "spin=" in load_content(tmp_path, text, FWHM=False).assumptions[0]
    assert load_content(tmp_path, text, FWHM=False, spin="++").assumptions == ()
    with pytest.raises(InputError, match=r"'Off_Off', 'On_Off'.*data_set=.*spin="):
        load_content(tmp_path, text + "# Extracted states: On_Off\n" + format_rows())


# The lines to skip, the width of the fourth column in multiples of σ, and the cross-section
REAL_FILES = {
    "33a.dat": (0, None, None),
    "Ni_on_glass.dat": (0, None, None),
    "ORSO_data.ort": (0, 1, "pp"),
    "ORSO_example.ort": (0, 1, None),
    "SNS_MAGREF.dat": (0, 1, "pp"),
    "c_PLP0000708_header.dat": (1, 1, None),
    "dot.mft": (-213, FWHM, None),
    "dot.out": (22, FWHM, None),
    "prist5_10K_m_025.Rqz.ort": (0, 1, None),
}


@pytest.mark.parametrize("name", REAL_FILES)
def test_real_files_match_loadtxt(shared, name):
    skipped_count, width, cross_section = REAL_FILES[name]
    table = np.loadtxt((shared / "files" / name).read_text().splitlines()[skipped_count:])
    table = table[table[:, 1:3].any(axis=1)]
    table = table[np.lexsort(table.T[::-1])]
    probe = load(shared / "files" / name)
    assert probe.polarized == bool(cross_section)
    probe = getattr(probe, cross_section) if cross_section else probe
    assert_curve(probe, *table.T[:2], *((table[:, 2], table[:, 3] / width) if width else (probe.dR, probe.dQ)))


def test_real_files_match_other_readers(shared):
    actual, expected = load(shared / "files/refl.txt"), load4(str(shared / "files/refl.txt"))
    assert_curve(actual.mm, expected.mm.Q, expected.mm.R, expected.mm.dR, expected.mm.dQ)
    expected = load(shared / "files/c_PLP0000708_header.dat", FWHM=True)
    assert_curve(load(shared / "files/c_PLP0000708.xml"), expected.Q, expected.R, expected.dR, expected.dQ)
    assert load(shared / "files/test.orb").polarized


@pytest.mark.parametrize(
    ("name", "reader"),
    [
        ("files/example.spec", "refl1d-ml reduce"),
        ("problems/data/REF_L_2893.txt", "SNS.Liquids"),
        ("problems/data/n101Gc1.reflA", "NCNR.NG1.*load_magnetic"),
    ],
)
def test_unsupported_real_files_name_their_reader(shared, name, reader):
    with pytest.raises(InputError, match=reader):
        load(shared / name)
