"""Plug into an optional library without importing it, whichever of the two the user imports first."""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from threading import get_ident
from types import ModuleType
from typing import Any


def import_after(trigger: str, plugin: str) -> None:
    """Import the module `plugin` as soon as the module `trigger` has been.

    If the plugin fails, that is logged and the trigger's import goes on. So without its plugin, a library must
    raise where it meets an op of ours that it cannot handle.
    """
    watcher = _Watcher(trigger, plugin)
    sys.meta_path.insert(0, watcher)
    if watcher.wait_for_trigger():
        watcher.plug_in()


class _Watcher(MetaPathFinder):
    def __init__(self, trigger: str, plugin: str) -> None:
        self._trigger, self._plugin = trigger, plugin
        self._waiting_thread: int | None = None
        self._is_searching = False

    def wait_for_trigger(self) -> bool:
        """Whether the trigger is imported, once any import of it that another thread began before now is over."""
        # An import statement waits for such a thread. If there is none, `find_spec` stops it from going further.
        self._waiting_thread = get_ident()
        with suppress(ImportError):
            __import__(self._trigger)
        self._waiting_thread = None
        return sys.modules.get(self._trigger) is not None

    def plug_in(self) -> None:
        # A thread that is importing the plugin may be waiting for the trigger, so it must not be waited for.
        if self._plugin in sys.modules:
            return
        try:
            __import__(self._plugin)
        except Exception:
            # Not a warning, which a filter could turn back into an error.
            message = "Importing %s failed, so ofg's support for %s is missing."
            logging.getLogger("ofg").exception(message, self._plugin, self._trigger)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # Python calls finders under one lock, so no other thread sees `_is_searching`. Nothing here may import.
        if name not in (self._trigger, self._plugin) or self._is_searching:
            return None
        if self._waiting_thread == get_ident():
            raise ModuleNotFoundError(name=name)
        self._is_searching = True
        try:
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in sys.meta_path)), None)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _StandInLoader(spec, self._execute)
        return spec

    def _execute(self, loader: Loader, module: ModuleType) -> None:
        if module.__name__ == self._plugin:
            # Importing only a submodule would not wait for a thread that is in the middle of the package.
            __import__(self._trigger)
            loader.exec_module(module)
        else:
            loader.exec_module(module)
            self.plug_in()


class _StandInLoader(Loader):
    """Stands in for a spec's loader, which other modules may share, until its module runs."""

    def __init__(self, spec: ModuleSpec, execute: Callable[[Loader, ModuleType], None]) -> None:
        self._spec, self._execute = spec, execute
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._execute(self._loader, module)
