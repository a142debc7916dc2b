"""The config file, which docs/command-line.md describes."""

import codecs
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from jaxmap.names import choices
from jaxmap.options import Options

_OPTIONS = [f.name for f in fields(Options) if f.name not in ("devices", "executor")] + ["quadrature"]
_KINDS: dict[type, str] = {str: "text in quotes", list: "a name in quotes, or a list of them", dict: "a table"}


@dataclass(frozen=True)
class Config:
    folder: Path  # to which its paths are relative
    model: str = ""
    data: str = ""
    output: str = ""
    by: list[str] = field(default_factory=list)
    per_group: list[str] = field(default_factory=list)
    decimal: str = ""
    encoding: str = ""
    parameters: dict[str, dict[str, Any]] = field(default_factory=dict)
    shared: dict[str, Any] = field(default_factory=dict)
    learn: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


def read_config(path: Path) -> Config:
    try:
        given = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    defaults = {name: value for name, value in vars(Config(path)).items() if name != "folder"}
    _require_known(given, defaults, "key")
    for name, value in given.items():
        kind = type(defaults[name])
        value = given[name] = [value] if kind is list and isinstance(value, str) else value
        if not isinstance(value, kind) or (kind is list and not all(isinstance(item, str) for item in value)):
            raise ValueError(f"{name} is {value!r}, but it must be {_KINDS[kind]}.")
    parameters = given.get("parameters", {})
    for name, value in parameters.items():
        parameters[name] = value if isinstance(value, dict) else {"init": value}
        _require_known(parameters[name], ("init", "prior", "constraint"), f"key of the parameter {name!r}")
    config = Config(path.parent, **given)
    _require_known(config.options, _OPTIONS, "option")
    for name in config.learn.keys() - config.shared.keys():
        raise ValueError(
            f"[learn] names {name!r}, which needs a starting value in [shared]. {choices(name, config.shared)}"
        )
    if "quadrature" in config.options and not config.learn:
        raise ValueError("The option quadrature is for empirical Bayes, so it needs [learn].")
    if not config.model:
        raise ValueError(f'{path} has no model. Add one above the first [table], such as model = "y ~ Normal(a * t)".')
    if config.decimal not in ("", ".", ","):
        raise ValueError(f'decimal is {config.decimal!r}, but it must be "." or ",".')
    try:
        codecs.lookup(config.encoding or "utf-8")
    except LookupError:
        raise ValueError(f'Unknown encoding {config.encoding!r}. Name one such as "cp1252".') from None
    return config


def _require_known(given: Mapping[str, Any], known: Collection[str], role: str) -> None:
    for name in given:
        if name not in known:
            raise ValueError(f"Unknown {role}: {name!r}. {choices(name, known)}")
