"""Making a quantized copy of a checkpoint in a new folder, which looks complete only once it is."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from compressed_tensors.entrypoints.convert import convert_checkpoint

from tetrad.checkpoints.readers.module import Settings
from tetrad.checkpoints.storage.safetensors_files import Safetensors
from tetrad.checkpoints.writer.quantizing import ExpertRounder
from tetrad.formats.rounding import Rounding

_UNFINISHED = "unfinished"
_CONFIG, _INDEX, _SINGLE = "config.json", "model.safetensors.index.json", "model.safetensors"
_WEIGHT_FILES = ".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx", ".onnx_data", ".index.json"


class Summary(NamedTuple):
    source_bytes: int  # both of the safetensors files
    result_bytes: int
    errors: dict[int, float]  # by layer: the norm of the rounding errors over that of the weights
    left_out: list[str]  # other files of weights
    caveats: list[str]


def check_is_free(out: Path) -> None:
    if (out / _UNFINISHED).exists():
        raise FileExistsError(f"{out} holds a run that was killed, or is still going; delete it, or choose another")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"{out} exists and is not an empty folder; nothing is ever overwritten")


def quantize_checkpoint(source: Safetensors, out: Path, rounding: Rounding, device: torch.device) -> Summary:
    if method := Settings.of(source.contents).get("quant_method"):
        raise ValueError(f"{source.source} is already quantized ({method}), and is never requantized")
    files = source.folder.all_names()
    shards = sorted(set(source.shard_of.values()))
    with _new_folder(out) as (links, result):
        rounder = ExpertRounder(source, rounding, device)
        with rounder.progress:
            for name in {_CONFIG, *(name for name in files if not name.endswith(_WEIGHT_FILES))}:
                (links / name).parent.mkdir(parents=True, exist_ok=True)
                (links / name).symlink_to(source.folder.require(name).resolve())
            _link_shards(source, shards, links)
            convert_checkpoint(str(links), result, rounder, max_workers=1, device="cpu")
        sizes = [sum(path.stat().st_size for path in folder.glob("*.safetensors")) for folder in (links, result)]
    left_out = [name for name in files if name.endswith(_WEIGHT_FILES) and name not in (*shards, _INDEX)]
    errors = {layer: error.relative for layer, error in sorted(rounder.errors.items())}
    return Summary(sizes[0], sizes[1], errors, left_out, rounder.writer.caveats)


def _link_shards(source: Safetensors, shards: list[str], links: Path) -> None:
    """The library would follow a stale index, so it gets only the files that count, and an index of its own."""
    count = len(shards)
    numbered = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
    new_names = dict(zip(shards, [_SINGLE] if count == 1 else numbered, strict=True))
    for shard, name in new_names.items():
        (links / name).symlink_to(source.folder.require(shard).resolve())
    for name in source.contents.names:
        source.tensor(name)  # it reads no values, but refuses a tensor that is damaged or is not where it is listed
    weight_map = {name: new_names[shard] for name, shard in source.shard_of.items()}
    (links / _INDEX).write_text(json.dumps({"weight_map": weight_map}), encoding="utf-8")


@contextlib.contextmanager
def _new_folder(out: Path) -> Iterator[tuple[Path, Path]]:
    """Gives a folder to work in, and one whose files then move to `out`. No loader takes that without its config."""
    check_is_free(out)
    is_new, work = not out.exists(), out / _UNFINISHED
    work.mkdir(parents=True)  # of two runs at once, this stops one
    try:
        (work / "source").mkdir()
        yield work / "source", work / "result"
        for path in sorted((work / "result").iterdir(), key=lambda path: path.name == _CONFIG):
            path.rename(out / path.name)
    finally:
        shutil.rmtree(work)
        if is_new and not any(out.iterdir()):
            out.rmdir()
