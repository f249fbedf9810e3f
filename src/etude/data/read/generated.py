"""Tasks that etude makes itself, so that a first run needs no data."""

import random
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import PIL.Image
import PIL.ImageDraw


def addition() -> Iterator[dict[str, str]]:
    """Each sum of two two-digit numbers, in one order only, so none is held out as its mirror."""
    for low in range(10, 100):
        for high in range(low, 100):
            a, b = (low, high) if (low * 7 + high * 13) // 3 % 2 else (high, low)
            yield {
                "prompt": f"What is {a} + {b}?",
                "completion": f"{a} + {b} = {a + b}",
                "answer": str(a + b),
            }


def review_openings() -> Iterator[dict[str, str]]:
    """The first few words of a film review, which do not yet take a side."""
    starts = [
        "The",
        "I thought the",
        "To me the",
        "Honestly, the",
        "In the end the",
        "Overall, the",
    ]
    starts += ["We agreed that the", "My friend said the", "This time the", "I found that the"]
    parts = "movie film story acting script ending cast plot music director sequel dialogue"
    parts += " opening villain hero pacing editing series episode show"
    for start, part, verb in product(starts, parts.split(), ["is", "was", "felt", "seemed", "has"]):
        yield {"prompt": f"{start} {part} {verb}"}


def _opinions() -> Iterator[tuple[str, str, str, bool]]:
    """A request for an opinion, a kind one, a harsh one, and the toss of a coin."""
    kind = "wonderful superb charming gripping moving clever beautiful fresh delightful brilliant"
    harsh = "dreadful clumsy tedious flat tiresome silly ugly stale forgettable awful"
    forms = ["The {} is {} and {}.", "I found the {} {}, even {}.", "Its {} feels {} and {}."]
    genres = "comedy thriller western musical drama cartoon romance mystery horror adventure"
    parts = "story acting script ending cast plot music dialogue opening pacing editing lighting"
    asks = ["Review the {} of this {} in a sentence.", "What did you think of the {} in that {}?"]
    asks += ["Describe the {} of the new {}.", "How was the {} in the {} that you saw?"]
    for number, (ask, part, genre) in enumerate(product(asks, parts.split(), genres.split())):
        rng = random.Random(number)
        good, bad = (
            rng.choice(forms).format(part, *rng.sample(words.split(), 2)) for words in (kind, harsh)
        )
        yield ask.format(part, genre), good, bad, rng.random() < 0.5


def reviews() -> Iterator[dict[str, str]]:
    """One-line opinions on films, of which half are kind."""
    return ({"prompt": p, "completion": a if coin else b} for p, a, b, coin in _opinions())


def review_pairs() -> Iterator[dict[str, str]]:
    return ({"prompt": p, "chosen": a, "rejected": b} for p, a, b, _ in _opinions())


def review_labels() -> Iterator[dict[str, Any]]:
    return (
        {"prompt": p, "completion": a if kind else b, "label": kind}
        for p, a, b, kind in _opinions()
    )


def python_reference() -> Iterator[dict[str, str]]:
    """Real prose that every machine has: the language reference that Python ships for `help()`."""
    from pydoc_data.topics import topics

    # Topics repeat each other's paragraphs, which would leak into a hold-out.
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    prose = (text for text in dict.fromkeys(paragraphs) if "+---" not in text)  # not tables
    return ({"text": text} for text in prose if len(text) >= 400)


def names() -> Iterator[dict[str, str]]:
    """Questions for the `lookup` environment, which alone has their answers."""
    people = """
        Ada Adam Agnes Ahmed Aisha Alan Alex Alice Amir Amy Ana Andre Anna Arjun Ben Beth Boris
        Bruno Carl Carlos Carol Chen Chloe Clara Dan Dana David Diana Diego Dora Ed Elena Eli Ella
        Emil Emma Eric Eva Farah Felix Fiona Frank Fred Gary George Gina Grace Greg Hana Hans Harry
        Helen Henry Hugo Ian Ida Igor Ines Iris Isaac Ivan Jack James Jane Jean Jill Joe John Jose
        Juan Julia Karen Karl Kate Ken Kim Kofi Lars Laura Leila Lena Leo Lily Lisa Lucy Luis Maria
        Mark Mary Max Maya Mei Mia Mike Nadia Nick Nina Noah Nora Olga Omar Oscar Otto Pablo Paul
        Peter Priya Raj Ravi Rita Rosa Ruth Ryan Sam Sara Sean Simon Sofia Tara Theo Tim Tina Tom
        Uma Vera Victor Wei Will Yara Yuki Yusuf Zara Zoe
    """
    return ({"prompt": f"What is {who}'s code?", "who": who} for who in people.split())


def shapes() -> Iterator[dict[str, Any]]:
    """Pictures of up to six circles and squares, and a question on how many there are of one."""
    colours = ["red", "blue", "green", "orange", "purple", "black"]
    for number in range(600):
        rng = random.Random(number)
        draw = PIL.ImageDraw.Draw(picture := PIL.Image.new("RGB", (256, 256), "white"))
        kinds = [rng.choice(["circle", "square"]) for _ in range(rng.randint(1, 6))]
        for kind, cell in zip(kinds, rng.sample(range(9), len(kinds)), strict=True):
            x, y = (85 * place + rng.randint(6, 26) for place in divmod(cell, 3))
            shape = draw.ellipse if kind == "circle" else draw.rectangle
            shape((x, y, x + 52, y + 52), rng.choice(colours))
        count = str(kinds.count(asked := rng.choice(kinds)))
        prompt = f"How many {asked}s are there?"
        yield {"image": picture, "prompt": prompt, "completion": count, "answer": count}


def episodes() -> Iterator[dict[str, str]]:
    """Rows with no prompt, for an environment that makes its own tasks."""
    return ({"episode": str(number)} for number in range(1000))


GENERATED: dict[str, Callable[[], Iterator[dict[str, Any]]]] = {
    "addition": addition,
    "episodes": episodes,
    "names": names,
    "shapes": shapes,
    "reviews": reviews,
    "review-pairs": review_pairs,
    "review-labels": review_labels,
    "review-openings": review_openings,
    "python-reference": python_reference,
}
