"""`refl1d_ml.use`, with which a model script selects the `ml` fitter."""

import sys
from importlib import import_module
from typing import Any

from refl1d_ml.errors import InputError
from refl1d_ml.options import check_is_problem, check_net
from refl1d_ml.plugin import startup


def use(problem: Any, net: str = "auto") -> Any:
    """Make `ml`, with the network kind `net`, the fitter of `problem` unless --fit or `method` names another.

    Registers the fitter if the start-up hook did not run, and raises InputError if it is too late for that or bumps
    is unsupported. Returns `problem`.
    """
    check_is_problem(problem)
    check_net(net)
    import_module("bumps.fitters")
    if startup.finder.unsupported_message:
        raise InputError(startup.finder.unsupported_message)
    state: Any = getattr(sys.modules.get(startup.get_module_name("api")), "state", None)
    # bumps sets base_path when it interprets its command line, and the plugin then records the options.
    if state is not None and state.base_path and not hasattr(state, "ml_command_options"):
        raise InputError(
            "use(problem) cannot select the ml fitter: this command chose its fitter before refl1d-ml was loaded, "
            "because Python did not process refl1d_ml.pth, as happens after pip install --target. Install refl1d-ml "
            "in the environment, or put `import refl1d_ml.plugin.startup` in a sitecustomize.py on PYTHONPATH."
        )
    problem.ml_net = net
    return problem
