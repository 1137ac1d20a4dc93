"""Running the convolutions of any network the fastest way. Its layers and weights stay what they are."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import winograd

MAX_THREADS = 4  # Winograd's blocks are too small to share among more.
LARGE_MAP = 2**20  # Values in one image's map, above which oneDNN finds a weight gradient faster channels-first.


def _channels_first(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].contiguous()


def _float32_to_learn(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """As autocast does on a GPU. On a CPU, group normalisation's backward pass is several times slower in bf16."""
    return inputs[0].float() if inputs[0].requires_grad and inputs[0].dtype == torch.bfloat16 else inputs[0]


def _strided(layer: nn.Conv2d, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """On a map smaller than the kernel, oneDNN's bf16 weight gradient of a strided layer is garbage."""
    if images.is_cpu and torch.is_grad_enabled() and min(images.shape[-2:]) < max(layer.kernel_size):
        with torch.autocast("cpu", enabled=False):
            return type(layer)._conv_forward(layer, images.to(weight.dtype), weight, bias)
    return type(layer)._conv_forward(layer, images, weight, bias)


@dataclass
class ThreeByThree:
    """`F.conv2d` with a padding of 1, by the way that is fastest in float32 on a CPU with AVX2.

    Args:
        constant: The weight will never change, so Winograd's transform of it can be kept.
    """

    stride: tuple[int, ...]
    constant: bool
    kernels: Tensor | None = None

    def __call__(self, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if images.is_cpu and images.dtype == torch.float32 and images.dim() == 4 and not torch.jit.is_tracing():
            learning = weight.requires_grad and torch.is_grad_enabled()
            if self.stride == (1, 1) and self._winograd_wins(images, weight, learning):
                result = self._by_winograd(images, weight)
                return result if bias is None else result.add_(bias[:, None, None])
            if learning and self.stride != (1, 1) and weight.shape[1] >= 64 and images.shape[1:].numel() > LARGE_MAP:
                result = F.conv2d(images.contiguous(), weight.contiguous(), bias, self.stride, 1)
                return result.contiguous(memory_format=torch.channels_last)
        return F.conv2d(images, weight, bias, self.stride, 1)

    def _winograd_wins(self, images: Tensor, weight: Tensor, learning: bool) -> bool:
        """Its transforms pay for themselves on wide layers with many tiles, and sooner with a backward pass."""
        width, tiles = min(weight.shape[:2]), winograd.count_tiles(len(images), *images.shape[2:])
        wins = width >= 128 and tiles >= (16 if self.constant else 40) or learning and width >= 64 and tiles >= 512
        return wins and torch.get_num_threads() <= MAX_THREADS

    def _by_winograd(self, images: Tensor, weight: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            if not self.constant or images.requires_grad:
                return winograd.Winograd.apply(images, weight)
            if self.kernels is None:
                self.kernels = winograd.transform_weight(weight).mT.contiguous().mT
            return winograd.convolve(images, self.kernels)


def speed_up(model: nn.Module, constant: bool = False) -> nn.Module:
    """Store convolution weights channels-last, and on a CPU with no more than AVX2 choose how 3 x 3 layers run.

    A `constant` model is only for inference: none of its weights may change afterwards.
    """
    avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
    for layer in model.modules():
        if isinstance(layer, nn.GroupNorm):
            layer.register_forward_pre_hook(_float32_to_learn)
        if not isinstance(layer, nn.Conv2d):
            continue
        if layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.in_channels < 16:
            # In channels-last, oneDNN's backward pass for such a thin layer corrupts the heap.
            layer.register_forward_pre_hook(_channels_first)
        else:  # `Module.to` on the whole model would also try 5-D tensors, and fail.
            layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        shape = (type(layer), layer.kernel_size, layer.padding, layer.dilation, layer.groups, layer.padding_mode)
        if avx2 and shape == (nn.Conv2d, (3, 3), (1, 1), (1, 1), 1, "zeros"):
            # Both `forward` and mmengine's folding of frozen normalisation go through this method.
            vars(layer)["_conv_forward"] = ThreeByThree(layer.stride, constant)
        elif layer.stride != (1, 1) and not constant:
            vars(layer)["_conv_forward"] = partial(_strided, layer)
    return model
