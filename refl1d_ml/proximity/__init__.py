"""Whether a thin layer at an interface is magnetic.

    units            conversions between moment, magnetization and magnetic SLD
    layers           `add_proximity_layer` and `magnetize`, for model scripts
    simulation       a simulated measurement
    hypotheses       the layer under test
    imperfections    the problem with a switch for the layer, and with the sample imperfections that mimic it
    script_fit       the fit of the script as it is written
    branches         the minima of each hypothesis with each subset of the imperfections
    comparison       their evidences
    odds             the log odds and their error, with replicates near a threshold
    detection_limit  the smallest detectable layer
    verdict, result  `proximity` and its result, with its `notes`
    batch_job        a series of verdicts, with their `temperatures`

Importing a package binds its name in the parent, replacing any function of that name, so this package is callable.
"""

import sys
from types import ModuleType
from typing import Any


class _CallablePackage(ModuleType):
    @property
    def __wrapped__(self) -> Any:
        from refl1d_ml.proximity.verdict import proximity

        return proximity

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.__wrapped__(*arguments, **options)


sys.modules[__name__].__class__ = _CallablePackage
