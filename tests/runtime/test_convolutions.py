import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from mmengine.model.efficient_conv_bn_eval import turn_on_efficient_conv_bn_eval_for_single_model
from torch import nn

from mmood.runtime import convolutions
from mmood.runtime.winograd import Winograd


@given(st.integers(1, 17), st.integers(1, 17), st.sampled_from([1, 2, 30]))
def test_winograds_convolution_equals_torchs_in_value_and_gradient(height, width, count):
    torch.manual_seed(0)
    images, weight = torch.randn(count, 3, height, width).requires_grad_(), torch.randn(5, 3, 3, 3).requires_grad_()
    pull = torch.randn(count, 5, height, width) / count
    found, expected = Winograd.apply(images, weight), F.conv2d(images, weight, padding=1)
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)
    gradients = [torch.autograd.grad(result, (images, weight), pull) for result in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-3)


@pytest.fixture
def winograd_calls(monkeypatch):
    """Take the paths of a small AVX2 machine, whichever this one is."""
    calls, apply = [], Winograd.apply
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setattr(convolutions, "MAX_THREADS", 10**6)
    monkeypatch.setattr(convolutions, "LARGE_MAP", 0)
    monkeypatch.setattr(Winograd, "apply", lambda *operands: calls.append(1) or apply(*operands))
    return calls


@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.parametrize(
    "options", [{}, dict(bias=False), dict(stride=2), dict(groups=2), dict(dilation=2), dict(padding_mode="reflect")]
)
def test_a_network_gives_the_same_results_and_gradients_when_sped_up(options, fold, winograd_calls):
    torch.manual_seed(0)
    stock = nn.Sequential(nn.Conv2d(128, 128, 3, padding=1, **options), nn.BatchNorm2d(128), nn.ELU(True)).eval()
    fast = copy.deepcopy(convolutions.speed_up(copy.deepcopy(stock)))
    if fold:
        turn_on_efficient_conv_bn_eval_for_single_model(fast)
    images, results = torch.randn(4, 128, 14, 11).requires_grad_(), []
    for network in (fast, stock):
        output = network(images)
        results.append([output, *torch.autograd.grad(output.square().mean(), [images, *network.parameters()])])
    for found, expected in zip(*results):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
    assert len(winograd_calls) == (options.keys() <= {"bias"}) and fast.state_dict().keys() == stock.state_dict().keys()


def test_a_constant_layer_keeps_its_transformed_weight_and_still_gives_gradients_to_images(winograd_calls):
    stock, images = nn.Conv2d(128, 128, 3, padding=1).requires_grad_(False), torch.randn(2, 128, 13, 14)
    fast = convolutions.speed_up(copy.deepcopy(stock), constant=True)
    for batch in (images, images[:1]):
        torch.testing.assert_close(fast(batch), stock(batch), rtol=0, atol=1e-4)
    assert fast._conv_forward.kernels is not None and not winograd_calls
    gradients = [torch.autograd.grad(layer(images.requires_grad_()).sum(), images) for layer in (fast, stock)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-3)


@pytest.mark.parametrize("size", [(1, 1), (1, 4), (2, 2), (3, 3), (5, 4)])
@pytest.mark.parametrize("stride", [1, 2])
def test_small_maps_have_the_right_weight_gradient_in_bf16(size, stride):
    torch.manual_seed(0)
    stock, images = nn.Conv2d(64, 8, 3, stride, 1), torch.randn(6, 64, *size)
    fast = copy.deepcopy(convolutions.speed_up(copy.deepcopy(stock)))
    stock(images).sum().backward()
    with torch.autocast("cpu", torch.bfloat16):
        fast(images).sum().backward()
    torch.testing.assert_close(fast.weight.grad, stock.weight.grad, rtol=0.02, atol=0.2)


def test_group_normalisation_learns_in_float32_and_predicts_in_bf16():
    layer, images = convolutions.speed_up(nn.GroupNorm(2, 4)), torch.randn(2, 4, 3, 3).bfloat16()
    assert layer(images).dtype == torch.bfloat16
    torch.testing.assert_close(layer(images.requires_grad_()), F.group_norm(images.float(), 2))


def test_an_exported_graph_holds_a_plain_convolution(winograd_calls):
    layer = convolutions.speed_up(nn.Conv2d(128, 128, 3, padding=1))
    graph, _ = torch.jit._get_trace_graph(layer, torch.randn(4, 128, 16, 16))  # As the ONNX exporter traces.
    assert "conv" in str(graph)
    assert not winograd_calls
