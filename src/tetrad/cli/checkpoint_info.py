"""`tetrad info CHECKPOINT`: each kind of expert layer, and who would run it."""

import itertools
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tetrad.checkpoints.readers.module import Settings
from tetrad.checkpoints.storage import open_headers
from tetrad.checkpoints.survey import Experts, survey
from tetrad.formats.catalog import layer_scheme_name
from tetrad.integrations.engines import forecast
from tetrad.specs.activations import Activation


def print_layers(source: str, ep: int, tp: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = open_headers(source, Path(scratch))
        kinds = survey(checkpoint, ep, tp)
    settings, is_gguf = Settings.of(checkpoint.contents), "block_count" in checkpoint.contents.config
    for kind in kinds:
        print(f"Layer{'s' * (len(kind.numbers) > 1)} {', '.join(_runs(kind.numbers))}")
        if (experts := kind.experts) is None:
            print(f"  load_experts refuses: {kind.refusal}")
            continue
        layer = experts.on_the_rank
        print(f"  {experts.count} experts, hidden {layer.hidden}, intermediate {experts.intermediate}")
        print(f"  format {layer_scheme_name(*layer.schemes)}, activation {_described(layer.activation)}")
        print(f"  on a rank: {layer.experts} experts of width {layer.intermediate}, {_size(_bytes(experts))} a layer")
        for engine in forecast.ENGINES:
            reason = forecast.refusal(engine, settings, is_gguf, experts)
            print(
                f"  {engine} {f'keeps its stock kernel, because {reason}' if reason else 'would hand them to Tetrad'}"
            )
    if total := sum(_bytes(kind.experts) * len(kind.numbers) for kind in kinds if kind.experts):
        print(f"\nThe packed experts take {_size(total)} on a rank.")
        print(
            "An engine's options, its code for this model or the chip may still keep a layer stock. Its log says why."
        )


def _runs(numbers: list[int]) -> Iterator[str]:
    for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        first, *others = (number for _, number in run)
        yield f"{first} to {others[-1]}" if others else str(first)


def _described(activation: Activation) -> str:
    limit = "" if math.isinf(activation.limit) else f", limit {activation.limit:g}"
    return f"{activation.name}{'' if activation.gated else ' without a gate'}{limit}"


def _bytes(experts: Experts) -> int:
    layer = experts.on_the_rank
    return layer.experts * (layer.gate_up.expert_bytes + layer.down.expert_bytes)


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.2f} MiB"
