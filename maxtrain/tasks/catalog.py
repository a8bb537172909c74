"""Finds the tasks that the keys name. This needs no JAX, and imports the harness only to look one up."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from maxtrain.config.files import suggest
from maxtrain.errors import ConfigError
from maxtrain.settings import Settings


@dataclass(frozen=True)
class CatalogSettings(Settings):
    tasks: tuple[str, ...]
    tasks_path: str

    @property
    def folder(self) -> Path | None:
        return Path(self.tasks_path).expanduser() if self.tasks_path else None


def check_available(settings: CatalogSettings) -> None:
    """Refuses what it can without importing the harness."""
    if importlib.util.find_spec("lm_eval") is None:
        raise ConfigError("tasks need lm-evaluation-harness: install the eval extra, or pip install lm_eval")
    if settings.folder and not settings.folder.is_dir():
        raise ConfigError(f"tasks_path={settings.tasks_path} must be a local folder of .yaml files.")


def find_tasks(settings: CatalogSettings) -> Any:
    """The harness's `TaskManager`, once it is clear that it knows every name. No dataset is read."""
    check_available(settings)
    from lm_eval.tasks import TaskManager

    # Listing the harness's own tasks takes seconds. A local group may hold some of them.
    manager = TaskManager(include_path=settings.folder, include_defaults=False)
    if not set(settings.tasks) <= {*manager.all_subtasks, *manager.all_tags}:
        manager = TaskManager(include_path=settings.folder)
    for name in settings.tasks:
        if name not in manager.all_tasks:
            _check_syntax(settings.folder)
            hint = suggest(name, manager.all_tasks)
            raise ConfigError(
                f"Unknown task {name}.{hint} `lm-eval ls tasks` lists the harness's own, "
                "and tasks_path adds those of a folder's .yaml files."
            )
    return manager


def _check_syntax(folder: Path | None) -> None:
    """The harness passes over a file that it cannot parse, which would only make its task look unknown."""
    for file in sorted(folder.rglob("*.yaml")) if folder else []:
        try:
            yaml.compose(file.read_bytes(), yaml.SafeLoader)
        except yaml.YAMLError as error:
            raise ConfigError(f"{file}, in tasks_path, is not valid YAML: {error}") from None
