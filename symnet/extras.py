"""Imports of the optional packages."""

from importlib import import_module
from types import ModuleType

from symnet.errors import SymnetError


class MissingExtraError(SymnetError, ImportError):
    """An optional package that a feature needs is not installed."""


def require(module: str, extra: str) -> ModuleType:
    """Imports `module`, or says which extra of symnet supplies it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This feature needs the optional package {module.partition('.')[0]} ({error}). "
            f'Install it from symnet\'s source folder with: pip install ".[{extra}]"'
        ) from error
