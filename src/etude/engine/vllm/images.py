"""A prompt's images as vLLM takes them. It runs the model's processor itself."""

from collections.abc import Sequence
from typing import Any

from etude.data.images.processor import ImageExpansion, Patch, has_patches


def unexpanded(prompt: Sequence[int], tokenizer: Any) -> tuple[list[int], list[ImageExpansion]]:
    """The prompt with one placeholder for each image, and the images."""
    if not has_patches(prompt):
        return [*prompt], []
    patches = {place: token for place, token in enumerate(prompt) if type(token) is Patch}
    shown = [patch.expansion for patch in patches.values() if not patch.number]
    ids, patch_id = [*map(int, prompt)], shown[0].processor.patch_id
    first, last = (tokenizer.encode(shown[n].text, add_special_tokens=False) for n in (0, -1))
    start, stop = (
        min(patches) - first.index(patch_id),
        max(patches) + last[::-1].index(patch_id) + 1,
    )
    # It is done in the text, as the ends of an expansion may have merged with their neighbours.
    text, rest = "", tokenizer.decode(ids[start:stop], clean_up_tokenization_spaces=False)
    for expansion in shown:
        before, _, rest = rest.partition(expansion.text)
        text += before + expansion.processor.placeholder
    ids[start:stop] = tokenizer.encode(text + rest, add_special_tokens=False)
    return ids, shown
