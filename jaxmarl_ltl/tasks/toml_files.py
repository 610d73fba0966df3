"""Reading the TOML files that people write."""

import re
import tomllib
from pathlib import Path
from typing import Any

from jaxmarl_ltl.errors import UserError


def read_toml(path: Path) -> dict[str, Any]:
    """As a `table`. The caller says which file a mistake is in."""
    try:
        return table("", tomllib.loads(text := path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise UserError(f"cannot read the file: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError("the file is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        numbers = re.findall(r"at line (\d+)", str(error))  # `repr` shows what is invisible
        lines = "".join(f" It reads {text.split(chr(10))[int(n) - 1][:100]!r}." for n in numbers)
        raise UserError(f"invalid TOML: {error}.{lines}") from None


def table(title: str, value: Any) -> dict[str, Any]:
    """A TOML table, with its keys in lower case."""
    if not isinstance(value, dict):
        raise UserError(f"'{title}' must be a table, written [{title}].")
    keys = [key.lower() for key in value]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise UserError(f"'{repeated[0]}' is given twice.")
    return dict(zip(keys, value.values(), strict=True))


def flattened(title: str, value: Any) -> dict[str, Any]:
    """A table of overrides, in which TOML has made `section.key = 1` into a table of its own."""
    flat: dict[str, Any] = {}
    for key, own in table(title, value).items():
        inner = table(key, own) if isinstance(own, dict) else None
        flat |= {key: own} if inner is None else {f"{key}.{k}": v for k, v in inner.items()}
    return flat
