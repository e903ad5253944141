"""A magnet beside a host layer."""

from refl1d.names import SLD, air

from refl1d_ml import magnetize


def build_stack(is_magnet_on_top=True):
    host, magnet = SLD("host", rho=2.6)(100, 4), SLD("magnet", rho=1.9, irho=0.1)(60, 6)
    middle = [host, magnet] if is_magnet_on_top else [magnet, host]
    for layer in middle:
        layer.thickness.pm(20)
        layer.interface.range(0, 10)
    magnetize(magnet, rhoM=(0, 4)).value = 3
    return SLD("substrate", rho=5.7)(0, 3) | middle[0] | middle[1] | SLD("cap", rho=4)(90, 8) | air


def get_probes(problem):
    return problem.active_model.probe.mm, problem.active_model.probe.pp
