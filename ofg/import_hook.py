"""Plug into an optional library without importing it, whichever of the two the user imports first."""

import importlib
import importlib.util
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def import_after(trigger: str, plugin: str) -> None:
    """Import the module `plugin` as soon as the module `trigger` has been."""
    if trigger in sys.modules:
        importlib.import_module(plugin)
    else:
        sys.meta_path.insert(0, _Watcher(trigger, plugin))


class _Watcher(MetaPathFinder):
    def __init__(self, trigger: str, plugin: str) -> None:
        self._trigger, self._plugin, self._searching = trigger, plugin, False

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != self._trigger or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_then_plug_in(module: ModuleType) -> None:
                loader.exec_module = execute
                execute(module)
                importlib.import_module(self._plugin)

            loader.exec_module = execute_then_plug_in
        return spec
