"""The steps of backends/unfused.py: one launch each, after a sort for the transposed GEMM."""

import torch
from torch import Tensor
from torch.nn import functional

from tetrad.backends.operations import VECTOR, Gemm
from tetrad.backends.triton import activations, combine, programs, steps, unfused_programs
from tetrad.backends.triton.device import Argument, Gpu
from tetrad.backends.unfused import Rows
from tetrad.specs.activations import Activation
from tetrad.specs.adapters import Adaptation, LowRank
from tetrad.specs.routing import Dense, GemmRouting, Indexed, Masked, TopK
from tetrad.specs.sizes import ceil_div, round_up


class TritonUnfused:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    def transposed_gemm(self, gemm: Gemm, rows: Rows, weights: Tensor, routing: GemmRouting, out: Tensor) -> None:
        layout, config, routes, matrix = gemm.weights, self.gpu.config, len(out), rows.matrix.contiguous()
        widths = config.widths(layout.scheme, gemm.input_kind)
        width = steps.choose_width(widths, routes, gemm.experts, isinstance(routing, Masked))
        items = steps.indexed_items(routing, gemm.block_m) if isinstance(routing, Indexed) else routes
        if isinstance(routing, Dense):
            chunks = steps.dense_chunks(routes, width)
            memory = steps.Memory(steps.Scratch(gemm.experts, None, gemm.input_kind), out)
        else:
            chunks = steps.Chunks.of(routes, gemm.experts, width, items)
            memory = steps.Memory(steps.Scratch(gemm.experts, chunks, gemm.input_kind), out)
            steps.ChunkSorter(self.gpu, routing, chunks, gemm.block_m)(routing, memory)
        vector = _vector([matrix, out], layout.n, layout.k)
        kernels = {  # all of them, so that no later token count compiles
            each: self.gpu.kernel(unfused_programs.transposed_gemm(config, layout.scheme, out.dtype, each, vector))
            for each in widths
        }
        kernels[width](
            chunks.most * layout.k_tiles,
            rows=matrix,
            weights=weights,
            out=out,
            sorted_ids=memory.sorted_routes.sorted_ids,
            expert_ids=memory.sorted_routes.expert_ids,
            live_slots=memory.sorted_routes.num_tokens_padded,
            routes=routes,
            top_k=0 if isinstance(routing, Dense) else rows.top_k,
            n_vectors=layout.n // vector,
            k_vectors=layout.k // vector,
            expert_vectors=layout.expert_bytes // 16,
        )

    def add_low_rank(self, term: LowRank, rows: Rows, blocks: Indexed, out: Tensor | None) -> Tensor:
        a, b, matrix = _with_dense_matrices(term.a), _with_dense_rows(term.b), _with_dense_rows(rows.matrix)
        narrow = matrix.new_empty(len(matrix) * rows.top_k, a.shape[2])
        target = narrow if out is None else out  # which is then given no columns
        sizes = {"rank": a.shape[2], "k": a.shape[3], "n": 0 if out is None else b.shape[2]}
        sizes |= {"row_stride": matrix.stride(0), "out_stride": target.stride(0)}
        sizes |= {"a_slot_stride": a.stride(0), "a_expert_stride": a.stride(1)}
        sizes |= {"b_slot_stride": b.stride(0), "b_expert_stride": b.stride(1), "b_row_stride": b.stride(2)}
        vector = _vector([matrix, a, b], *sizes.values())
        self.gpu.kernel(unfused_programs.add_low_rank(matrix.dtype, a.shape[2], target.stride(1), vector))(
            len(blocks.expert_ids),
            rows=matrix,
            a=a,
            b=b,
            narrow=narrow,
            out=target,
            sorted_ids=blocks.sorted_ids,
            group_ids=blocks.expert_ids,
            live_slots=blocks.num_tokens_padded,
            routes=len(narrow),
            top_k=rows.top_k,
            experts=a.shape[1],
            **{name: size // vector for name, size in sizes.items()},
        )
        return narrow

    def outer_products(self, narrow: Tensor, rows: Rows, blocks: Indexed, out: Tensor) -> None:
        (groups, rank, k), matrix = out.shape, _with_dense_rows(rows.matrix)
        ascending = blocks.expert_ids.masked_fill(blocks.expert_ids < 0, groups)
        every_group = torch.arange(groups + 1, dtype=torch.int32, device=out.device)
        sizes = {"rank": rank, "k": k, "row_stride": matrix.stride(0)}
        vector = _vector([narrow, matrix, out], *sizes.values())
        self.gpu.kernel(unfused_programs.outer_products(out.dtype, rank, vector))(
            groups * ceil_div(k, unfused_programs.tile_columns(rank)),
            narrow=narrow,
            rows=matrix,
            out=out,
            sorted_ids=blocks.sorted_ids,
            first_blocks=torch.searchsorted(ascending, every_group, out_int32=True),
            routes=len(narrow),
            top_k=rows.top_k,
            **{name: size // vector for name, size in sizes.items()},
        )

    def activate(self, activation: Activation, products: Tensor) -> Tensor:
        out = products.new_empty(len(products), products.shape[1] // (2 if activation.gated else 1))
        self.gpu.kernel(unfused_programs.activate(out.dtype, activation.gated))(
            ceil_div(out.numel(), activations.VALUES.value),
            products=products,
            out=out,
            count=out.numel(),
            **_activation_arguments(activation),
        )
        return out

    def combine(self, results: Tensor, routing: TopK, experts: int, out: Tensor) -> None:
        tokens, hidden = out.shape
        if (padded := round_up(hidden, VECTOR)) != hidden:
            wider = out.new_empty(tokens, padded)
            self.combine(functional.pad(results, (0, padded - hidden)), routing, experts, wider)
            out.copy_(wider[:, :hidden])
            return
        self.gpu.kernel(programs.combine(out.dtype))(
            tokens * ceil_div(hidden, combine.FEATURES.value),
            results=results,
            out=out,
            router_weights=routing.weights,
            **steps.top_k_arguments(routing.ids, routing.expert_map),
            experts=experts,
            top_k=routing.ids.shape[1],
            vectors=hidden // VECTOR,
            out_stride=hidden // VECTOR,
        )

    def activate_with_terms(
        self, activation: Activation, products: Tensor, x: Tensor, routing: TopK, adaptation: Adaptation
    ) -> tuple[Tensor, Tensor]:
        routes, rank = len(products), adaptation.largest_rank
        intermediate = products.new_empty(routes, products.shape[1] // (2 if activation.gated else 1))
        narrow = products.new_empty(routes, unfused_programs.padded_rank(rank), dtype=torch.float32)
        tensors, sizes = _factors(adaptation, x, "gate_a", "gate_b", "up_a", "up_b", "down_a")
        tensors |= {"x": x, "products": products, "intermediate": intermediate}
        sizes |= {"hidden": x.shape[1], "width": intermediate.shape[1]}
        vector = _vector(list(tensors.values()), *sizes.values())
        self.gpu.kernel(unfused_programs.activate_with_terms(x.dtype, activation.gated, rank, vector))(
            routes,
            narrow=narrow,
            **tensors,
            **{name: size // vector for name, size in sizes.items()},
            **_routing_arguments(routing, adaptation),
            **_activation_arguments(activation),
        )
        return intermediate, narrow

    def combine_with_term(
        self, results: Tensor, narrow: Tensor, routing: TopK, adaptation: Adaptation, out: Tensor
    ) -> None:
        (tokens, hidden), rank = out.shape, narrow.shape[1]
        tensors, sizes = _factors(adaptation, results, "down_b")
        tensors |= {"results": results, "out": out}
        sizes |= {"hidden": hidden}
        vector = _vector(list(tensors.values()), *sizes.values())
        self.gpu.kernel(unfused_programs.combine_with_term(out.dtype, rank, vector))(
            tokens * ceil_div(hidden, unfused_programs.sum_features(rank, vector)),
            narrow=narrow,
            router_weights=routing.weights,
            **tensors,
            **{name: size // vector for name, size in sizes.items()},
            **_routing_arguments(routing, adaptation),
        )


def _activation_arguments(activation: Activation) -> dict[str, Argument]:
    number = activations.NUMBERS[activation.name]
    return {"activation": number, "limit": activation.limit, "alpha": activation.alpha, "beta": activation.beta}


def _routing_arguments(routing: TopK, adaptation: Adaptation) -> dict[str, Argument]:
    ids = adaptation.adapter_ids
    return steps.top_k_arguments(routing.ids, routing.expert_map) | {
        "adapter_ids": None if ids is None else steps.as_words(ids),
        "adapter_id_words": 0 if ids is None else ids.itemsize // torch.int32.itemsize,
        "slots": adaptation.slots,
        "experts": adaptation.experts,
        "top_k": routing.ids.shape[1],
    }


def _factors(adaptation: Adaptation, stand_in: Tensor, *names: str) -> tuple[dict[str, Tensor], dict[str, int]]:
    """The arguments of by_route.py for factors such as "up_a". An absent one has `stand_in`, which is never read."""
    tensors, sizes = {}, {}
    for name in names:
        role, is_first = name[:-2], name.endswith("a")
        tensors[name], sizes[f"{role}_rank"] = stand_in, 0
        if term := adaptation.terms.get(role):
            tensors[name] = _with_dense_matrices(term.a) if is_first else _with_dense_rows(term.b)
            sizes[f"{role}_rank"] = term.a.shape[2]
        for index, axis in enumerate(("slot", "expert") if is_first else ("slot", "expert", "row")):
            sizes[f"{name}_{axis}_stride"] = tensors[name].stride(index) if term else 0
    return tensors, sizes


def _with_dense_matrices(factor: Tensor) -> Tensor:
    return factor if factor.stride()[2:] == (factor.shape[3], 1) else factor.contiguous()


def _with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _vector(tensors: list[Tensor], *sizes: int) -> int:
    """The values that a kernel may move at a time."""
    is_aligned = all(tensor.data_ptr() % (VECTOR * tensor.itemsize) == 0 for tensor in tensors)
    return VECTOR if is_aligned and all(size % VECTOR == 0 for size in sizes) else 1
