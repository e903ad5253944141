"""The import hook that adapts bumps. refl1d_ml.pth or refl1d_ml.start imports this module at interpreter start-up.

bumps has no entry points for fitters, and fixes the choices of --fit before it loads a model. At module level, import
nothing that Python has not already loaded.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# For each module of bumps that the plugin uses: its name in bumps 1.0, and from 1.1 on.
_MODULE_NAMES = {
    "fitters": ("bumps.fitters", "bumps.fitters"),
    "legacy_options": ("bumps.options", "bumps.gui.old_options"),
    "options": ("bumps.webview.server.fit_options", "bumps.options"),
    "state": ("bumps.webview.server.state_hdf5_backed", "bumps.state"),
    "fit_thread": ("bumps.webview.server.fit_thread", "bumps.fit_thread"),
    "api": ("bumps.webview.server.api", "bumps.api"),
    "cli": ("bumps.webview.server.cli", "bumps.cli"),
}
# In dependency order: the functions of this package that patch each module, as "module:function".
ADAPTERS = {
    "fitters": ("library:adapt_fitters",),
    "legacy_options": ("fitter:adapt_legacy_options",),
    "options": ("fitter:adapt_fit_options",),
    "state": ("sessions:adapt_state",),
    "api": ("server:adapt_api", "export:adapt_api", "custom_tab:adapt_api"),
    "cli": ("command:adapt_cli",),
}


def get_module_name(key: str) -> str:
    """Return the name that the installed bumps gives to the module `key` of `_MODULE_NAMES`."""
    return _MODULE_NAMES[key][_has_module("bumps.api")]


def import_bumps_module(key: str) -> Any:
    from importlib import import_module

    return import_module(get_module_name(key))


def _has_module(name: str) -> bool:
    """Whether bumps has the module `name`. importlib.util.find_spec would import its parent packages."""
    from importlib.machinery import PathFinder
    from pathlib import Path

    import bumps

    directory = Path(bumps.__path__[0]).joinpath(*name.split(".")[1:-1])
    return PathFinder.find_spec(name, [str(directory)]) is not None


class _AdaptingFinder:
    """A meta path finder that runs a module's adapters directly after the module has executed."""

    unsupported_message: str | None = None  # Set by the first failure, which disables the plugin.

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not any(name in names for names in _MODULE_NAMES.values()) or name not in _get_adapters():
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None or spec.loader is None:
            return None
        execute_module = spec.loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            execute_module(module)
            if module.__name__ == name:
                self.adapt_module(module)

        spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec

    def adapt_module(self, module: ModuleType) -> None:
        import logging
        from pkgutil import resolve_name

        if self.unsupported_message:
            return
        try:
            for name in map(get_module_name, _MODULE_NAMES):
                if not _has_module(name):  # A partly adapted bumps would fail during the fit.
                    raise ModuleNotFoundError(f"No module named {name!r}")
            for adapter in _get_adapters()[module.__name__]:
                resolve_name(f"{__package__}.{adapter}")(module)
        except Exception as error:  # The stock fitters must work with any version of bumps.
            self.unsupported_message = (
                f"refl1d-ml does not support this version of bumps, so the ml fitter is unavailable ({error!r}). "
                "Run `pip install --upgrade refl1d-ml`, which installs supported versions of refl1d and bumps."
            )
            logging.getLogger(__name__).warning(self.unsupported_message)
            if unregister_fitter := getattr(sys.modules.get(f"{__package__}.fitter"), "unregister_fitter", None):
                unregister_fitter()


def _get_adapters() -> dict[str, tuple[str, ...]]:
    """Return ADAPTERS by the modules' names."""
    return {get_module_name(key): adapters for key, adapters in ADAPTERS.items()}


def _adapt_imported_modules(modules: list[ModuleType]) -> None:
    """Adapt modules that were imported before the hook, and update the names that were imported from them."""
    replacements = {}
    for module in modules:
        originals = dict(vars(module))
        finder.adapt_module(module)
        for name, original in originals.items():
            # A function that the module only imports is patched for that module alone.
            if vars(module)[name] is not original and getattr(original, "__module__", None) == module.__name__:
                replacements[id(original)] = vars(module)[name]
    for importer in list(sys.modules.values()):
        for name, value in list(getattr(importer, "__dict__", {}).items()):
            if id(value) in replacements:
                setattr(importer, name, replacements[id(value)])


def install_hook() -> None:
    """Adapt bumps now if it is imported, and otherwise on import. Further calls have no effect."""
    if finder in sys.meta_path:
        return
    sys.meta_path.insert(0, finder)
    if "bumps.fitters" in sys.modules:
        _adapt_imported_modules([sys.modules[name] for name in _get_adapters() if name in sys.modules])


finder = _AdaptingFinder()
install_hook()
