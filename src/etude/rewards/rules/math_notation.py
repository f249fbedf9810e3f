"""Ways to write an answer of which math-verify would read only a part, or something else."""

import math
import re
from decimal import Decimal
from fractions import Fraction

_START = r"(?<![\w.^/])(?<!\d,)"  # not within a number, a name or a power
_DECIMAL = r"(?:\d{1,3}(?:,\d{3}){1,9}|\d{1,30})(?:\.\d{1,30})?(?!\d)"
_FRACTION = r"\d{1,9}/[1-9]\d{0,8}"

_SCALES = {
    "dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6,
    "crore": 10**7, "billion": 10**9, "trillion": 10**12,
}  # fmt: skip
_SCALE = rf"(?:{'|'.join(_SCALES)})s?\b"
_GAP = r"(?:[ \xa0~$*]|\\[ ,;)]|\\(?:text[a-z]*|mathrm|mbox)\{){0,6}"
_TERM = re.compile(
    rf"{_START}(?:\\[dt]?frac\{{(\d{{1,9}})\}}\{{([1-9]\d{{0,8}})\}}|({_FRACTION}|{_DECIMAL}))"
    rf"({_GAP})({_SCALE}(?: {_SCALE}){{0,3}})",
    re.IGNORECASE,
)
_TERMS = re.compile(rf"{_TERM.pattern}(?: {_TERM.pattern})*", re.IGNORECASE)
_SCIENTIFIC = re.compile(
    rf"{_START}(\d+(?:\.\d+)?)(?:[eE]| ?(?:[x×*·]|\\times|\\cdot) ?10\^)"
    r"(?:\{([-+]?\d{1,3})\}|([-+]?\d{1,3})\b)"
)

_TEXT = re.compile(r"\\(?:text[a-z]*|mathrm|mbox)\{([^{}]*)\}|\\[ ,;!]|~")
_ITEM = re.compile(
    rf"{_START}(-?)(?:\\?\$)?({_FRACTION}|{_DECIMAL})(%?)(?: (?!and\b|or\b)([a-zA-Z]{{2,}})\b)?"
)
_LIST = re.compile(rf"{_ITEM.pattern}(?:(?:,? and |[,;] |(?<=[a-zA-Z]) ){_ITEM.pattern})+")
_CONTINUED = re.compile(r"(?:[(\[{]|(?:[\d})]|\\[a-z]+),? (?:and )?)$")
_SIGNED = rf"-?{_DECIMAL}"
# In prose, two numbers are often two clauses: "of the 30, 20", or "he had 25 and 20 remain".
_LAST_WHOLE = re.compile(
    rf"{_START}(?:({_SIGNED}(?:, {_SIGNED})+(?:,? and|,) {_SIGNED})(?: \w+)?\W*"
    rf"|({_SIGNED} and {_SIGNED})\W*|(\d+(?::(?!00)\d+)+)\D*)$"
)
_TIME = re.compile(
    rf"{_START}(?<!\d:)(\d\d?)(?=:| ?[ap]\.?m\b)(?::([0-5]\d))?(?::([0-5]\d))?(?!:?\d)"
    r"(?: ?([ap])\.?m\b)?",
    re.IGNORECASE,
)
_CUE = re.compile(
    rf"\b(?:(?:how many|in|number of)(?: more)? ({'|'.join(_SCALES)})|([mb]illion)"
    r"|(?P<ratio>ratio|odds|proportion))s?\b"
)

Time = tuple[int, str]  # seconds after 0:00, and "a", "p" or ""


def cues(question: str) -> tuple[str, ...]:
    """What a question says of its answer: "ratio", and any scale word that it counts in."""
    return (*sorted({m.lastgroup or m[m.lastindex or 0] for m in _CUE.finditer(question.lower())}),)


def without_scale_words(text: str) -> str:
    """`7 million` is 7000000."""

    def digits(run: re.Match[str]) -> str:
        total, gaps = Fraction(), ""
        for above, below, number, gap, words in _TERM.findall(run[0]):
            scale = math.prod(_SCALES[word.rstrip("s")] for word in words.lower().split())
            total += Fraction(number.replace(",", "") or f"{above}/{below}") * scale
            gaps += gap  # which may open a \text, or close a formula
        return f"{total}{gaps.rstrip()}"

    return _TERMS.sub(digits, text)


def without_exponents(prose: str) -> str:
    """Outside a formula, only the 4 of `4e-21` would be read."""
    return _SCIENTIFIC.sub(lambda m: f"{Decimal(f'{m[1]}e{m[2] or m[3]}'):f}", prose)


def _unwrapped(text: str) -> str:
    return " ".join(_TEXT.sub(r" \1 ", text).replace("{:}", ":").split())


def as_list(answer: str, given: str) -> tuple[str, str | None] | None:
    """If the answer is plain numbers, perhaps with units: it and the last such list, in LaTeX."""
    if not (whole := _LIST.fullmatch(_unwrapped(answer).rstrip("."))):
        return None
    ordered = len({unit for *_, unit in _ITEM.findall(whole[0]) if unit}) > 1  # 3 ft 2 in

    def latex(found: re.Match[str]) -> str:
        items = ", ".join("".join(item[:3]).replace(",", "") for item in _ITEM.findall(found[0]))
        return f"({items})" if ordered else items

    given = _unwrapped(given)
    for found in _LIST.finditer(given):
        # What stands beside it may be more of the list, in another notation.
        before, after = given[: found.start()], given[found.end() :]
        if not (_CONTINUED.search(before) or re.search(r"^[\w!^]|[\d\\]", after)):
            return latex(whole), latex(found)
    return latex(whole), None


def whole_of(number: str, prose: str) -> str | None:
    """The list or ratio that ends the prose, if this number is only a part of it."""
    found = _LAST_WHOLE.search(prose[-200:])
    whole = found and found[found.lastindex or 0]
    return whole if whole and number in re.split(r":|,? and |, ", whole) else None


def ratio_as_tuple(text: str) -> str:
    """As a chain of divisions, 1:2:3 would equal 1:3:2."""
    if not re.fullmatch(r"[1-9]\d*(?: ?: ?\d+){2,}", text):
        return text
    parts = [*map(int, text.split(":"))]
    return f"({', '.join(str(Fraction(part, parts[0])) for part in parts)})"


def times(text: str, *, only: bool = False) -> list[Time]:
    """The times of day in a text. With `only`, none if it has other numbers too."""
    text = _unwrapped(text)
    if only and re.search(r"\d", _TIME.sub("", text)):
        return []
    return [
        (3600 * int(hour) + 60 * int(minute or 0) + int(second or 0), half.lower())
        for hour, minute, second, half in _TIME.findall(text)
    ]


def same_time(a: Time, b: Time) -> bool:
    """`3:10 pm` is `15:10`, and may be written `3:10`."""
    noon = 12 * 3600

    def of_day(seconds: int, half: str) -> int:
        return seconds % noon + noon * (half == "p") if half else seconds

    return of_day(*a) == of_day(*b) or (a[0] == b[0] and not (a[1] and b[1]))
