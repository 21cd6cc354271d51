"""Packs a layer's weights into panels of TILE_COLUMNS outputs, in the form that `matmul` reads fastest."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from sluiceway.kernels.backend import Weights
from sluiceway.kernels.cpu import quantization, shrinking
from sluiceway.kernels.cpu.integers import STORED_AS
from sluiceway.kernels.cpu.jit import Floats
from sluiceway.kernels.cpu.memory import Arena
from sluiceway.kernels.cpu.target import LANES, LINEAR_TILE, WIDENS_FLOAT16

TILE_COLUMNS = LINEAR_TILE[1] * LANES

_PACKED_WEIGHTS = 1 << 20  # at a time, so that packing needs no copy of a whole tensor
_FILLS = dict.fromkeys(STORED_AS.values(), quantization.fill) | {shrinking.STORED_AS: shrinking.fill}
_EXACT_TYPES = {"uint32": torch.bfloat16, "uint16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True)
class Matrix:
    # [panels, inputs, a run of TILE_COLUMNS weights] as `load_weights` reads it, or as `integers` or `shrinking` says
    panels: NDArray[Any]
    bias: Floats  # [panels, TILE_COLUMNS]
    inputs: int
    outputs: int
    is_gated: bool
    bits: int | None  # of a code, if it is quantised


def pack(arena: Arena, bits: int | None, *layers: Weights) -> Matrix:
    """Packs one layer, or a gate and an up layer. Those take half of each panel, so that one tile holds both."""
    matrix = allocate(arena, bits, *layers)
    fill(matrix.panels, *layers)
    return matrix


def allocate(arena: Arena, bits: int | None, *layers: Weights, copies: int = 1) -> Matrix:
    """A matrix with these layers' bias, and empty panels for `copies` of their weights, rounded to `bits` if given."""
    (outputs, inputs), dtypes = layers[0].weight.shape, {layer.weight.dtype for layer in layers}
    biases = [torch.zeros(outputs) if layer.bias is None else layer.bias.float() for layer in layers]
    bias = _interleave([bias[:, None] for bias in biases]).flatten(1).numpy().copy()
    count, bits = copies * len(bias), bits and max(bits, layers[0].least_bits)
    if bits and bits in STORED_AS:
        panels = arena.zeros((count, quantization.panel_size(inputs, bits)), STORED_AS[bits])
    elif size := copies == 1 and shrinking.panel_size(*(layer.weight for layer in layers)):
        panels = arena.zeros((count, size), shrinking.STORED_AS)
    elif dtypes == {torch.bfloat16}:
        panels = arena.zeros((count, inputs, TILE_COLUMNS // 2), np.uint32)
    else:
        stored = np.uint16 if dtypes == {torch.float16} and WIDENS_FLOAT16 else np.float32
        panels = arena.zeros((count, inputs, TILE_COLUMNS), stored)
    return Matrix(panels, bias, inputs, outputs, len(layers) > 1, quantization.BITS.get(panels.dtype))


def fill(panels: NDArray[Any], *layers: Weights) -> None:
    count = max(1, _PACKED_WEIGHTS // (TILE_COLUMNS * layers[0].weight.shape[1]))
    pieces = (torch.split(layer.weight, count * TILE_COLUMNS // len(layers)) for layer in layers)
    fill_piece = _FILLS.get(panels.dtype.type, _fill_exactly)
    for first, *parts in zip(range(0, len(panels), count), *pieces, strict=True):
        fill_piece(panels[first : first + count], _interleave(parts))


def _fill_exactly(panels: NDArray[Any], weights: torch.Tensor) -> None:
    home, runs = torch.from_numpy(panels).view(_EXACT_TYPES[panels.dtype.name]), weights.transpose(1, 2)
    if home.dtype == torch.bfloat16:
        runs = torch.unflatten(runs, 2, (-1, 2, LANES)).transpose(3, 4)
    home.view(runs.shape).copy_(runs)


def _interleave(tensors: list[torch.Tensor]) -> torch.Tensor:
    """[panels, TILE_COLUMNS, inputs], in which each tensor has an equal part of every panel."""
    columns = TILE_COLUMNS // len(tensors)
    missing = -len(tensors[0]) % columns
    padded = (functional.pad(x, (0, 0, 0, missing)) if missing else x for x in tensors)
    parts = [torch.unflatten(x.detach(), 0, (-1, columns)) for x in padded]
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
