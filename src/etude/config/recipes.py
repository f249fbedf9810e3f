"""The configs that ship in the package. The first line of each is a comment that describes it."""

from pathlib import Path

from etude.errors import InputError, did_you_mean, os_explained
from etude.system.files import user_path

RECIPES = dict(sorted((p.stem, p) for p in Path(__file__).parents[1].glob("recipes/*.toml")))


def copy_out(name: str, target: Path | None) -> Path:
    """Returns the new file: by default, and in a folder, NAME.toml."""
    if (recipe := RECIPES.get(name.removesuffix(".toml"))) is None:
        raise InputError(f"There is no recipe '{name}'. {did_you_mean(name, RECIPES)}")
    target = user_path(target or ".")
    with os_explained(f"Cannot write {target}"):
        if target.is_dir():
            target /= recipe.name
        if target.suffix.lower() != ".toml":
            raise InputError(f"{target}: a recipe is TOML. Give a name that ends in .toml.")
        if target.exists():
            raise InputError(f"{target} exists. Name another: etude recipes {recipe.stem} FILE")
        target.write_bytes(recipe.read_bytes())
    return target
