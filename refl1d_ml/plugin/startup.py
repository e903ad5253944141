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

SERVER_PACKAGE = "bumps.webview.server"
# For each module of bumps, in dependency order: the functions of this package that patch it, as "module:function".
ADAPTERS = {
    "bumps.fitters": ("library:adapt_fitters",),
    "bumps.options": ("fitter:adapt_legacy_options",),
    f"{SERVER_PACKAGE}.fit_options": ("fitter:adapt_fit_options",),
    f"{SERVER_PACKAGE}.state_hdf5_backed": ("sessions:adapt_state",),
    f"{SERVER_PACKAGE}.api": ("server:adapt_api", "export:adapt_api", "custom_tab:adapt_api"),
    f"{SERVER_PACKAGE}.cli": ("command:adapt_cli",),
}


class _AdaptingFinder:
    """A meta path finder that runs a module's adapters directly after the module has executed."""

    unsupported_message: str | None = None  # Set by the first failure, which disables the plugin.

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in ADAPTERS:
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
            _check_module_layout()
            for adapter in ADAPTERS[module.__name__]:
                resolve_name(f"{__package__}.{adapter}")(module)
        except Exception as error:  # The stock fitters must work with any version of bumps.
            self.unsupported_message = (
                f"refl1d-ml does not support this version of bumps, so the ml fitter is unavailable ({error!r}). "
                "Install the version of bumps that refl1d requires, or upgrade refl1d-ml."
            )
            logging.getLogger(__name__).warning(self.unsupported_message)
            if unregister_fitter := getattr(sys.modules.get(f"{__package__}.fitter"), "unregister_fitter", None):
                unregister_fitter()


def _check_module_layout() -> None:
    """Raise ModuleNotFoundError if a module in ADAPTERS has moved: a partly adapted bumps fails during the fit."""
    from importlib.machinery import PathFinder
    from pathlib import Path

    root = Path(sys.modules["bumps"].__path__[0]).parent
    for name in ADAPTERS:
        # importlib.util.find_spec would import the parent packages.
        if PathFinder.find_spec(name, [str(root.joinpath(*name.split(".")[:-1]))]) is None:
            raise ModuleNotFoundError(f"No module named {name!r}")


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
    if modules := [sys.modules[name] for name in ADAPTERS if name in sys.modules]:
        _adapt_imported_modules(modules)


finder = _AdaptingFinder()
install_hook()
