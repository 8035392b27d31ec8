"""The dense linear layer."""

import json
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_kimi_plugin.kernels.config import Tile, config_for, recorded_tokens, token_chunks
from vllm_kimi_plugin.kernels.gemm.arguments import gemm_arguments
from vllm_kimi_plugin.kernels.gemm.mainloop import input_pointers, multiply_tile, tile_rows
from vllm_kimi_plugin.kernels.gemm.operand import first_operand
from vllm_kimi_plugin.kernels.gemm.overlap import prefetch_weights, prefetches, wait_for_previous
from vllm_kimi_plugin.kernels.gemm.sum_parts import sum_parts
from vllm_kimi_plugin.kernels.launch.per_batch import PerBatch, per_token
from vllm_kimi_plugin.kernels.launch.replay import BatchLimit, run_recorded
from vllm_kimi_plugin.kernels.launch.steps import launch
from vllm_kimi_plugin.kernels.layer_kernel import LayerKernel, define_op, reader_key
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.pack import PackedWeight
from vllm_kimi_plugin.kernels.shapes import padded


@triton.jit(do_not_specialize=["token_count"])
def _linear_kernel(
    out_ptr: tl.tensor, inputs_ptr: tl.tensor, input_scales_ptr: tl.tensor, words_ptr: tl.tensor, scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor, token_count: tl.tensor,
    COLUMNS: tl.constexpr, GATHER_RUN: tl.constexpr,
    C: tl.constexpr,
) -> None:  # fmt: skip
    first_column, split = tl.program_id(0) * C.BLOCK_N, tl.program_id(2)
    if prefetches(C.PDL, C.BLOCK_M):
        prefetch_weights(words_ptr, scales_ptr, first_column, split, C.BLOCK_N, C)
    wait_for_previous(C.PDL)
    tokens, live = tile_rows(tl.program_id(1) * C.BLOCK_M, token_count, C.BLOCK_M)
    total = multiply_tile(
        input_pointers(inputs_ptr, tokens, split, C.K, C.SPLIT_K, GATHER_RUN),
        words_ptr, scales_ptr, row_scales_ptr, first_column, split, C,
    )  # fmt: skip
    if input_scales_ptr is not None:
        total *= tl.load(input_scales_ptr + tokens)[:, None]
    columns = first_column + tl.arange(0, C.BLOCK_N)[None, :]
    tl.store(
        out_ptr + (tokens * C.SPLIT_K + split)[:, None] * COLUMNS + columns,
        total.to(out_ptr.dtype.element_ty),
        mask=live[:, None] & (columns < COLUMNS),
    )


def linear(out: Tensor, x: Tensor, weight: PackedWeight, layout: Layout, tile: Tile) -> None:
    """Compute out = x @ weight.T with one given tile."""
    if weight.size != (padded(out.shape[1]), padded(x.shape[1])):
        raise ValueError(f"a packed {weight.size} matrix cannot map {x.shape[1]} columns to {out.shape[1]}")
    tokens, columns, target = PerBatch(len(out)), out.shape[1], out
    if tile.split_k > 1:
        target = per_token(out.new_empty(len(out), 1, tile.split_k, columns, dtype=torch.float32))
    operand, gather_run = first_operand(x, layout, tile)
    launch(
        _linear_kernel, (weight.size[0] // tile.block_n, tokens.in_pieces_of(tile.block_m), tile.split_k),
        out_ptr=target, token_count=tokens, COLUMNS=columns, GATHER_RUN=gather_run,
        **gemm_arguments(operand, weight, layout, tile),
    )  # fmt: skip
    if tile.split_k > 1:
        sum_parts(out, target, None, layout.overlaps_launches)


@dataclass(frozen=True)
class LinearKernel(LayerKernel):
    """A linear layer's kernel for every token count, callable under graphs and `torch.compile`."""

    outputs: int
    schedule: tuple[Any, ...]

    def __call__(self, x: Tensor, weight: PackedWeight) -> Tensor:
        if x.ndim == 2:
            return torch.ops.vllm_kimi.linear.default(x, *weight, self.key)
        return self(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], self.outputs)


@cache
def _parse(key: str) -> tuple[Layout, int, list[Tile]]:
    layout, outputs, schedule = json.loads(key)
    return Layout.parse(layout), outputs, [Tile(*tile) for tile in schedule]


def _piece(key: str, out: Tensor, x: Tensor, *weight: Tensor) -> None:
    layout, _, schedule = _parse(key)
    linear(out, x, PackedWeight(*weight), layout, config_for(schedule, len(x)))


def _new_output(x: Tensor, words: Tensor, scales: Tensor, row_scales: Tensor, key: str) -> Tensor:
    return x.new_empty((x.shape[0], _parse(reader_key(key, 0))[1]))


def _linear_op(x: Tensor, words: Tensor, scales: Tensor, row_scales: Tensor, key: str) -> Tensor:
    key = reader_key(key, x.shape[0])
    weight, out = PackedWeight(words, scales, row_scales), _new_output(x, words, scales, row_scales, key)
    chunks = token_chunks(x.shape[0], x.element_size() * max(weight.size))
    for chunk in chunks:
        piece = (out, x) if len(chunks) == 1 else (out[chunk], x[chunk])
        run_recorded(_piece, key, *piece, *weight, batch=BatchLimit(2, recorded_tokens(len(piece[0]), chunks[0].stop)))
    return out


define_op("linear", _linear_op, _new_output)
