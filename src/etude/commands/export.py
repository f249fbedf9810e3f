"""`etude export`: any checkpoint as a folder that plain transformers loads."""

import json
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from transformers import GenerationConfig

from etude.engine.load.location import run_of
from etude.engine.load.source import Source
from etude.engine.parallel.state import load_state, on_disk
from etude.errors import InputError
from etude.runs.card import write_card
from etude.runs.checkpoints import damage, last_whole, write_folder
from etude.runs.folder import RunFolder
from etude.runs.sources import write_base


def export(checkpoint: Path, target: Path) -> Path:
    """Returns the checkpoint that was used: for a run folder, its last whole one."""
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise InputError(f"{target} exists. Name a new folder.")
    if latest := last_whole(RunFolder(checkpoint).checkpoints()):
        checkpoint = latest
    elif not (checkpoint / "state.json").is_file():
        raise InputError(f"{checkpoint} is neither a checkpoint nor a run folder that has one.")
    elif problem := damage(checkpoint):
        raise InputError(f"The checkpoint {checkpoint} is damaged: {problem}.")
    source = Source.find("CHECKPOINT", str(checkpoint))
    module = source.load(torch.float32, torch.device("cpu"))
    module.generation_config = GenerationConfig.from_pretrained(checkpoint)
    run = RunFolder(checkpoint.resolve().parent.parent)

    def write(folder: Path) -> None:
        with on_disk():
            module.save_pretrained(folder)
            source.save_processing(folder)
            for file in checkpoint.glob("adapter_*"):
                (folder / "adapter").mkdir(exist_ok=True)
                shutil.copy(file, folder / "adapter")
            if source.adapter:
                _settle_base(source, folder, target.resolve())
            if checkpoint.resolve() in run.checkpoints():
                with suppress(ValueError):  # the run's config or metrics are gone, or unreadable
                    write_card(folder, run, load_state(checkpoint, "step")["step"])

    with on_disk():
        target.parent.mkdir(parents=True, exist_ok=True)
    write_folder(target.resolve(), write)
    return checkpoint


def _settle_base(source: Source, folder: Path, target: Path) -> None:
    """An early release's adapter may name as its base another adapter, which peft would skip, or
    a folder that its run will remove."""
    assert source.adapter
    base, under = source.adapter.base, source.adapter.under
    if under or run_of(Path(base)):
        write_base(replace(source, model=base, adapter=under), folder / "base")
        base = str(target / "base")
    file = folder / "adapter" / "adapter_config.json"
    config = json.loads(file.read_bytes()) | {"base_model_name_or_path": base}
    file.write_text(json.dumps(config, indent=2), encoding="utf-8")
