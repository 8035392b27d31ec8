"""The down GEMM for a few tokens. A program sums its columns over all of a token's experts, so no kernel follows.

One token would leave 15 of the matrix instruction's 16 rows idle. Here they hold the token's other parts: its other
experts' hidden values, or with a split, the other pieces of K. The tile stacks a few weight rows for each part,
and only the diagonal is kept:

               weights of part  0  1  2  3
        inputs of part 0        #  .  .  .
                       1        .  #  .  .
                       2        .  .  #  .
                       3        .  .  .  #
"""

import triton
import triton.language as tl
from torch import Tensor

from vllm_kimi_plugin.kernels.config import Tile
from vllm_kimi_plugin.kernels.gemm.arguments import gemm_arguments
from vllm_kimi_plugin.kernels.gemm.mainloop import input_pointers, multiply_tile
from vllm_kimi_plugin.kernels.gemm.operand import Operand
from vllm_kimi_plugin.kernels.gemm.overlap import prefetch_weights, prefetches, wait_for_previous
from vllm_kimi_plugin.kernels.launch.per_batch import PerBatch
from vllm_kimi_plugin.kernels.launch.steps import launch
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe.choices import CHOICE_ARGUMENTS, Choices, chosen_expert
from vllm_kimi_plugin.kernels.pack import PackedWeight


@triton.jit(do_not_specialize=["topk_weights_ptr", *CHOICE_ARGUMENTS])
def _unsorted_down_kernel(
    out_ptr: tl.tensor, inputs_ptr: tl.tensor, input_scales_ptr: tl.tensor, words_ptr: tl.tensor, scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    ids_ptr: tl.tensor, expert_map_ptr: tl.tensor, id_words: tl.tensor, global_experts: tl.tensor,
    local_experts: tl.tensor, topk_weights_ptr: tl.tensor,
    TOP_K: tl.constexpr, COLUMNS: tl.constexpr, PARTS: tl.constexpr,
    C: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = C.BLOCK_N // PARTS
    first_column, token = tl.program_id(0) * WIDTH, tl.program_id(1)
    end = (token + 1) * TOP_K
    row_parts = tl.arange(0, C.BLOCK_M) % PARTS
    fragment_rows = tl.arange(0, C.BLOCK_N // 16)[:, None] * 16
    fragment_parts = fragment_rows // WIDTH
    diagonal = tl.arange(0, C.BLOCK_M)[:, None] == tl.arange(0, C.BLOCK_N)[None, :] // WIDTH
    if prefetches(C.PDL, C.BLOCK_M):
        early_slots = tl.minimum(token * TOP_K + fragment_parts // C.SPLIT_K, end - 1)
        early = chosen_expert(early_slots, ids_ptr, expert_map_ptr, id_words, global_experts, local_experts)
        first_rows = tl.maximum(early, 0) * C.N + first_column + fragment_rows % WIDTH
        prefetch_weights(words_ptr, scales_ptr, first_rows, fragment_parts % C.SPLIT_K, C.BLOCK_N, C)
    wait_for_previous(C.PDL)

    sums = tl.zeros((C.BLOCK_M, WIDTH), tl.float32)
    for turn in range(tl.cdiv(TOP_K * C.SPLIT_K, PARTS)):
        first = token * TOP_K + turn * (PARTS // C.SPLIT_K)
        slots = tl.minimum(first + row_parts // C.SPLIT_K, end - 1)
        taken = chosen_expert(slots, ids_ptr, expert_map_ptr, id_words, global_experts, local_experts) >= 0
        taken &= first + row_parts // C.SPLIT_K < end
        # A turn with a single expert is skipped if that is elsewhere. Among several, the first here stands in.
        weight_slots = first if PARTS == C.SPLIT_K else tl.minimum(first + fragment_parts, end - 1)
        experts = chosen_expert(weight_slots, ids_ptr, expert_map_ptr, id_words, global_experts, local_experts)
        if PARTS > C.SPLIT_K or experts >= 0:
            factors = tl.load(topk_weights_ptr + slots).to(tl.float32)
            if input_scales_ptr is not None:
                factors *= tl.load(input_scales_ptr + slots)
            total = multiply_tile(
                input_pointers(inputs_ptr, slots * C.SPLIT_K + row_parts % C.SPLIT_K, 0, C.K // C.SPLIT_K, 1),
                words_ptr, scales_ptr, row_scales_ptr,
                tl.maximum(experts, 0) * C.N + first_column + fragment_rows % WIDTH, fragment_parts % C.SPLIT_K, C,
            )  # fmt: skip
            products = tl.sum(tl.where(diagonal, total, 0.0).reshape(C.BLOCK_M, PARTS, WIDTH), 1)
            sums += tl.where(taken[:, None], products * factors[:, None], 0.0)
    columns = first_column + tl.arange(0, WIDTH)
    tl.store(out_ptr + token * COLUMNS + columns, tl.sum(sums, 0).to(out_ptr.dtype.element_ty), mask=columns < COLUMNS)


def unsorted_down(
    out: Tensor, hidden: Operand, weight: PackedWeight, choices: Choices, topk_weights: Tensor, layout: Layout,
    tile: Tile,
) -> None:  # fmt: skip
    """Do what `down` does for slots that were not sorted, so that a slot's row is the slot itself."""
    (tokens, columns), top_k = out.shape, topk_weights.shape[1]
    parts = tile.parts(top_k)
    launch(
        _unsorted_down_kernel, (weight.size[0] * parts // tile.block_n, PerBatch(tokens)),
        out_ptr=out, topk_weights_ptr=topk_weights.contiguous(), **choices._asdict(),
        TOP_K=top_k, COLUMNS=columns, PARTS=parts, **gemm_arguments(hidden, weight, layout, tile),
    )  # fmt: skip
