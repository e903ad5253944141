"""Simulated curves and file writers for the tests of `load` and `reduce`."""

import io
import zipfile

import numpy as np
from refl1d.names import SLD, Experiment, QProbe, air

from refl1d_ml import load

FWHM = np.sqrt(8 * np.log(2))
Q = np.linspace(0.01, 0.2, 20)
R = np.r_[1e-9 / Q[:-1] ** 4, -1e-7]
DR, DQ = 0.05 * np.abs(R) + 1e-7, 0.02 * Q
NAN = np.full(20, np.nan)
WAVELENGTH = 1.5406


def format_rows(*columns, separator=" "):
    table = np.column_stack(columns or (Q, R, DR, DQ))
    return "".join(separator.join(f"{value:.12e}" for value in row) + "\n" for row in table)


def load_content(directory, content, filename="curve.dat", **options):
    (directory / filename).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load(directory / filename, **options)


def assert_curve(probe, Q=Q, R=R, dR=DR, dQ=DQ):
    np.testing.assert_allclose([probe.Q, probe.R, probe.dR, probe.dQ], [Q, R, dR, dQ], rtol=1e-9)


def compute_xray_reflectivity(theta):
    q = 4 * np.pi * np.sin(np.radians(theta)) / WAVELENGTH
    sample = SLD("Si", rho=20)(0, 3) | SLD("film", rho=10)(150, 5) | air
    return Experiment(sample=sample, probe=QProbe(q, 0 * q)).reflectivity()[1]


def create_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return buffer.getvalue()


# Each writer takes scans as (2θ, raw counts, attenuation, seconds per point, whether θ is coupled to 2θ).
def format_xrdml(scans, tag="counts"):
    def join(values):
        return " ".join(map(str, values))

    def format_positions(axis, values):
        limits = f"<startPosition>{values[0]}</startPosition><endPosition>{values[-1]}</endPosition>"
        return f'<positions axis="{axis}" unit="deg">{limits}</positions>\n'

    text = '<?xml version="1.0" encoding="UTF-8"?>\n<xrdMeasurements xmlns="http://www.xrdml.com/XRDMeasurement/1.3">\n'
    text += f'<xrdMeasurement><usedWavelength><kAlpha1 unit="Angstrom">{WAVELENGTH}</kAlpha1></usedWavelength>\n'
    for angle, counts, attenuation, seconds, is_coupled in scans:
        text += f'<scan scanAxis="{"Gonio" if is_coupled else "Omega"}"><dataPoints>\n'
        text += format_positions("2Theta", angle if is_coupled else [1]) + format_positions("Omega", angle / 2)
        text += f"<beamAttenuationFactors>{join(attenuation)}</beamAttenuationFactors>\n"
        text += f"<commonCountingTime>{seconds}</commonCountingTime>\n"
        text += f"<{tag}>{join(counts if tag == 'counts' else counts * attenuation)}</{tag}></dataPoints></scan>\n"
    return text + "</xrdMeasurement></xrdMeasurements>\n"


def format_ras(scans, unit="counts", axis="TwoThetaOmega"):
    text = "*RAS_DATA_START\n"
    for angle, counts, attenuation, seconds, is_coupled in scans:
        fields = {"AXIS_X": axis if is_coupled else "Omega", "UNIT_X": "deg", "UNIT_Y": unit, "STEP": 0.02}
        fields |= {"SPEED": 60 * 0.02 / seconds, "SPEED_UNIT": "deg/min"}
        text += f'*RAS_HEADER_START\n*HW_XG_WAVE_LENGTH_ALPHA1 "{WAVELENGTH}"\n'
        text += "".join(f'*MEAS_SCAN_{key} "{value}"\n' for key, value in fields.items())
        position = angle / 2 if axis.startswith("Omega") else angle
        rows = format_rows(position, counts / (seconds if unit == "cps" else 1), attenuation)
        text += f"*RAS_HEADER_END\n*RAS_INT_START\n{rows}*RAS_INT_END\n"
    return text + "*RAS_DATA_END\n"


def format_rasx(scans):
    members = {}
    for index, (angle, counts, attenuation, seconds, is_coupled) in enumerate(scans):
        members[f"Data{index}/Profile{index}.txt"] = "\ufeff" + format_rows(angle, counts, attenuation, separator="\t")
        members[f"Data{index}/MesurementConditions{index}.xml"] = (
            f"<MeasurementConditions><HWConfigurations><XrayGenerator><WavelengthKalpha1>{WAVELENGTH}"
            "</WavelengthKalpha1></XrayGenerator></HWConfigurations><ScanInformation>"
            f"<AxisName>{'TwoThetaTheta' if is_coupled else 'Omega'}</AxisName><Step>0.02</Step>"
            f"<Speed>{1.2 / seconds}</Speed><SpeedUnit>deg/min</SpeedUnit></ScanInformation></MeasurementConditions>"
        )
    return create_zip(members)


def format_brml(scans):
    members = {}
    for index, (angle, counts, attenuation, seconds, is_coupled) in enumerate(scans):
        # The offset of θ is an alignment correction, which must not reach Q.
        rows = format_rows(
            0 * angle + seconds, attenuation, angle, angle / 2 + 0.01, counts * attenuation, separator=","
        )
        axes = '<ScanAxisInfo AxisId="TwoTheta"/>' * is_coupled + '<ScanAxisInfo AxisId="Theta"/>'
        members[f"Experiment0/RawData{index}.xml"] = (
            f'<RawData><DataRoutes><DataRoute RouteFlag="Measured"><ScanInformation><ScanAxes>{axes}</ScanAxes>'
            f"</ScanInformation>{''.join(f'<Datum>{row}</Datum>' for row in rows.split())}<DataViews>"
            '<RawDataView Start="0" Length="1" LogicName="MeasuredTime"/>'
            '<RawDataView Start="1" Length="1" LogicName="AbsorptionFactor"/><RawDataView Start="2" Length="2">'
            '<Varying><FieldDefinitions AxisId="TwoTheta"/><FieldDefinitions AxisId="Theta"/></Varying></RawDataView>'
            '<RawDataView Start="4" Length="1"><Recording Category="Count"/></RawDataView></DataViews></DataRoute>'
            f'</DataRoutes><Tube><WaveLengthAlpha1 Unit="Å" Value="{WAVELENGTH}"/></Tube></RawData>'
        )
    return create_zip(members)


def format_uxd(scans, marker="2THETACOUNTS"):
    """UXD has no attenuator column."""
    text = f"; simulated\n_FILEVERSION=2\n_WL1={WAVELENGTH}\n"
    for angle, counts, _, seconds, is_coupled in scans:
        text += f"_DRIVE='{'COUPLED' if is_coupled else 'THETA'}'\n_STEPTIME={seconds}\n"
        text += f"_START={angle[0]}\n_STEPSIZE={angle[1] - angle[0]}\n_{marker}\n"
        values = counts / (seconds if marker.endswith("CPS") else 1)
        text += format_rows(angle, values) if "THETA" in marker else format_rows(values).replace("\n", " ", 7)
    return text
