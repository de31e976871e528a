"""What a config file may name. jsonargparse imports a class before it checks it, and importing runs code."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from fedlightning.config.files import COMPONENTS
from fedlightning.errors import require

FILE_FLAG = "stored"  # hands the parser a file's values; as a key of that file, it would load another unchecked
# No class of ours belongs under these keys, and others, such as loggers, may write anywhere or connect.
_FOREIGN = re.compile(r"(callbacks|loggers|data\.datamodules)(\..*)?")


def check_imports(value: Any, allow_import: Sequence[str], path: str | Path, key: str = "") -> None:
    """Refuse the values of the file at `path` if they name a class that is neither shipped nor allowed."""
    if isinstance(value, str) and re.search(r"[:\[{]", value):  # jsonargparse reads any text as YAML
        with suppress(yaml.YAMLError):
            value = parsed if isinstance(parsed := yaml.safe_load(value), dict | list) else value
    if isinstance(value, dict | list):
        for inner_key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            check_imports(inner, allow_import, path, f"{key}.{inner_key}".lstrip("."))
    elif isinstance(value, str):
        words = re.findall(r"[^.+]+", key)
        setting = ".".join(word for word in words if word not in ("init_args", "class_path"))
        foreign = _FOREIGN.fullmatch(setting)
        names_class = setting in COMPONENTS or "class_path" in key + value or setting.split(".")[0] == FILE_FLAG
        own_setting = allow_import and re.search(r"(callbacks|loggers|datamodules)\W.*init_args", key)
        if names_class or (foreign and not own_setting):
            named = re.fullmatch(r"[\w.]+", value)
            shipped = not foreign and re.fullmatch(r"(fedlightning\.[\w.]*\.)?\w+", value) and setting != FILE_FLAG
            allowed = named and any(value.startswith(f"{package}.") for package in allow_import)
            package = value.partition(".")[0] if named and "." in value else "PACKAGE"
            require(
                bool(shipped or allowed),
                f"{path} sets {key} to {value!r}, which is not a class of fedlightning. Importing runs code: "
                f"if you trust it, add --allow-import {package}.",
            )
