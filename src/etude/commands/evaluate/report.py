"""An evaluation's result as text: a table, and what is needed to read it."""

from collections.abc import Iterator, Mapping
from typing import Any

from etude.commands.evaluate.figures import place

_OFTEN_TRUNCATED = 0.05
_IF_ANY = ("env/failed_calls", "env/timeouts", "env/crashes", "env/forks")


def report(result: Mapping[str, Any]) -> Iterator[str]:
    sides = {role: result[role] for role in ("model", "baseline") if role in result}
    drawn, rule = result["settings"]["eval"], result["pass"]
    for role, side in sides.items():
        yield f"{role}: {side['name']}"
    how = f"at temperature {drawn['temperature']:g}" if drawn["temperature"] else "greedy"
    limits = ""
    if env := result["settings"].get("env"):
        limits = f" a turn, and {env['max_turns']:,} turns and {env['max_tokens']:,} tokens in all"
    yield (
        f"{result['rows']:,} row{'s' * (result['rows'] > 1)} × {drawn['samples']}, {how}, up to "
        f"{drawn['max_new_tokens']:,} tokens{limits}\n"
    )
    yield from _table(result, sides)
    yield (
        f"\nIn brackets: {result['confidence']:.0%} confidence intervals over prompts. "
        f"avg@{drawn['samples']} is the mean reward."
    )
    each = f"each of {' and '.join(rule['rewards'])} that applies"
    yield (
        f"A sample passes when {each if rule['rewards'][1:] else rule['rewards'][0]} gives at "
        f"least {rule['min_score']:g} (min_score)."
    )
    for side in sides.values():
        yield from _cautions(side, played=bool(env))
    gap = result.get("difference", {}).get(name := f"avg@{drawn['samples']}")
    if gap and gap["low"] is not None:
        ahead = "model" if gap["low"] > 0 else "baseline" if gap["high"] < 0 else None
        yield (
            f"On {name} the {ahead} is ahead: the paired interval excludes 0."
            if ahead
            else f"On {name} these prompts do not tell the two apart: the interval includes 0."
        )
    yield f"The samples and result.json are in {result['out']}"


def _table(result: Mapping[str, Any], sides: Mapping[str, Any]) -> Iterator[str]:
    columns = {role: side["figures"] for role, side in sides.items()}
    if "difference" in result:
        columns["difference"] = result["difference"]
    names = sorted({name for figures in columns.values() for name in figures}, key=place)
    for kind in ("rewards/", "sources/"):  # one alone would repeat the average
        if len(lines := [name for name in names if name.startswith(kind)]) == 1:
            names.remove(lines[0])
    for name in {*names}.intersection(_IF_ANY):
        if not any(side["figures"][name]["mean"] for side in sides.values()):
            names.remove(name)
    prompts = result["model"]["figures"]["tokens"]["prompts"]
    rows = [["", *columns]] if len(columns) > 1 else []
    for name in names:
        cells = (_cell(name, found.get(name), key, prompts) for key, found in columns.items())
        rows.append([name, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "   ".join(map(str.ljust, row, widths)).rstrip()


def _cell(name: str, figure: Mapping[str, Any] | None, column: str, prompts: int) -> str:
    if figure is None:
        return "-"
    percent = name.startswith("pass@") or name in ("truncated", "env/crashes")
    decimals = 1 if percent or name == "tokens" else 2 if name.startswith("env/") else 4
    style = f"{'+' * (column == 'difference')}.{decimals}{'%' if percent else 'f'}"
    text = f"{figure['mean']:{style}}"
    if figure["low"] is not None:
        text += f" [{figure['low']:{style}}, {figure['high']:{style}}]"
    return f"{text} on {figure['prompts']:,} prompts" if figure["prompts"] < prompts else text


def _cautions(side: Mapping[str, Any], *, played: bool) -> Iterator[str]:
    name, samples = side["name"], side["samples"]
    if side["unscored"]:
        yield (
            f"{side['unscored']:,} of the {samples:,} samples of {name} are unscored, and are left "
            f"out. Counting them as failures, {side['passed'] / samples:.1%} of samples pass."
        )
    if (cut := side["figures"]["truncated"]["mean"]) >= _OFTEN_TRUNCATED:
        others = ", env.max_turns or env.max_tokens" * played
        yield (
            f"{cut:.0%} of the samples of {name} were cut off, and are scored as they stand. "
            f"Raise eval.max_new_tokens{others} to let them finish."
        )
