"""Imports the files and modules that `plugins` names.

No other key runs code, except that a task in `tasks_path` may name functions for the harness to import.
"""

import hashlib
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from maxtrain import registered
from maxtrain.config import values
from maxtrain.errors import ConfigError, MaxtrainError

Given = Mapping[str, Any]


def load_named(
    in_files: Sequence[tuple[Path, Given]], on_line: Sequence[Given], notices: list[str]
) -> list[str]:
    """Loads the `plugins` that wins among these layers, and returns it with each file's whole path."""
    plugins: list[str] = []
    for file, given in [*in_files, *((None, given) for given in on_line)]:
        if "plugins" in given:
            names = values.typed({"plugins": given["plugins"]}, str(file or ""))["plugins"]
            plugins = [_locate(name, file) for name in names]
    load(plugins, notices)
    return plugins


def load(plugins: Sequence[str], notices: list[str]) -> None:
    """Each is imported once in a process."""
    for plugin in plugins:
        module = _module_name(plugin)
        if module in sys.modules:
            continue
        before = _registrations()
        if _is_file(plugin):
            import_file(plugin, "The plugin")
        else:
            _import_module(plugin)
        if _registrations() == before:
            notices.append(f"The plugin {plugin} registers nothing new.")


def _is_file(plugin: str) -> bool:
    return plugin.endswith(".py") or os.sep in plugin


def _locate(plugin: str, named_in: Path | None) -> str:
    """A file is looked for beside the config that names it, and then from the working folder."""
    if not _is_file(plugin):
        return plugin
    path = Path(plugin).expanduser()
    if named_in and (named_in.parent / path).is_file():
        path = named_in.parent / path
    return str(path.resolve())


def _module_name(plugin: str) -> str:
    """Files of one name in two folders are two modules, and neither hides an installed one."""
    if not _is_file(plugin):
        return plugin
    return f"maxtrain_plugin_{hashlib.sha256(os.fsencode(plugin)).hexdigest()[:12]}"


def import_file(file: str, what: str) -> ModuleType:
    """Imports it once in a process. `what` names it in errors."""
    path = Path(file).expanduser().resolve()
    name = _module_name(str(path))
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if not (path.is_file() and spec and spec.loader):
        problem = "is not a .py file" if path.exists() else "does not exist"
        raise ConfigError(f"{what} {path} {problem}.")
    if str(path.parent) not in sys.path:  # As a script may, it imports the files beside it.
        sys.path.append(str(path.parent))
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except (Exception, SystemExit) as error:  # A plugin can fail as any program can.
        del sys.modules[name]
        raise _failure(f"{what} {path}", error) from error
    return sys.modules[name]


def _import_module(name: str) -> None:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise ConfigError(
                f"The plugin {name} is not an installed module. To name a file, end it in .py."
            ) from None
        raise _failure(f"The plugin {name}", error) from error
    except (Exception, SystemExit) as error:
        raise _failure(f"The plugin {name}", error) from error


def _failure(what: str, error: BaseException) -> ConfigError:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.name == "<module>"]
    where = f" at line {lines[0]}" if lines else ""
    cause = str(error) if isinstance(error, MaxtrainError) else f"{type(error).__name__}: {error}"
    return ConfigError(f"{what} failed{where}: {cause}")


def _registrations() -> list[dict[str, Any]]:
    return [dict(table) for table in (registered.KEYS, *registered.ROWS.values())]
