"""Texts with {fields} that users may replace: SDPO's teacher prompts, a judge's rubric."""

import re
from collections.abc import Collection, Mapping

from etude.errors import InputError, did_you_mean

# Other braces, as in JSON or \\boxed{}, are text. So is a field in doubled braces.
_FIELD = re.compile(r"\{(\{[A-Za-z_]\w*\}|[A-Za-z_]\w*)\}")


def check_fields(key: str, text: str, known: Collection[str], required: Collection[str]) -> None:
    found = [name for name in _FIELD.findall(text) if not name.startswith("{")]
    for name in found:
        if name not in known:
            raise InputError(
                f"{key} has the unknown field {{{name}}}. {did_you_mean(name, known)} "
                f"For the text itself, write {{{{{name}}}}}."
            )
    for name in required:
        if name not in found:
            raise InputError(f"{key} lacks the field {{{name}}}. Add it where that text belongs.")


def fill(text: str, values: Mapping[str, str]) -> str:
    """In one pass, so that braces in a value are never read as fields."""
    return _FIELD.sub(lambda field: values.get(field[1], field[1]), text)
