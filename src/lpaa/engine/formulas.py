"""PyTorch's elementwise operations on a kernel's vectors, to float32's precision."""

import math
import operator
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from lpaa.engine.jit import Vector

aten = torch.ops.aten
_TANH_TERMS = (8 / math.pi) ** 0.5, (8 / math.pi) ** 0.5 * 0.044715


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def exp(x: Vector) -> Vector:
    """For x up to 88."""
    twos = (x * math.log2(math.e)).rounded()
    series = _polynomial(x - twos * math.log(2), [1 / math.factorial(n) for n in range(7)])
    return x.choose("<", -87, 0, series * twos.power_of_two())


def _sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(-x.at_least(-88)))


def _normal(x: Vector) -> tuple[Vector, Vector]:
    """The normal distribution and its density, by Abramowitz and Stegun's 26.2.17."""
    density = exp(x * x * -0.5) * (2 * math.pi) ** -0.5
    terms = 0, 0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429
    tail = density * _polynomial(1 / (1 + 0.2316419 * abs(x)), terms)
    return x.choose("<", 0, tail, 1 - tail), density


def _gelu_backward(gradient: Vector, x: Vector) -> Vector:
    below, density = _normal(x)
    return gradient * (below + x * density)


def _gated_by(sigmoid: Callable[[Vector], Vector]) -> dict[Any, Callable[..., Vector]]:
    def tanh_gate(x: Vector) -> Vector:
        """What GELU's tanh form takes for the normal distribution."""
        return sigmoid(x * _polynomial(x * x, _TANH_TERMS))

    def tanh_gelu_backward(gradient: Vector, x: Vector) -> Vector:
        gate, slope = tanh_gate(x), _TANH_TERMS[0] + 3 * _TANH_TERMS[1] * x * x
        return gradient * gate * (1 + (1 - gate) * x * slope)

    def silu_backward(gradient: Vector, x: Vector) -> Vector:
        gate = sigmoid(x)
        return gradient * gate * (1 + x * (1 - gate))

    return {
        aten.sigmoid.default: sigmoid,
        (aten.gelu.default, "tanh"): lambda x: x * tanh_gate(x),
        (aten.gelu_backward.default, "tanh"): tanh_gelu_backward,
        aten.silu.default: lambda x: x * sigmoid(x),
        aten.silu_backward.default: silu_backward,
    }


def _fitted(function: Callable[..., Any], degree: int, span: list[float]) -> list[float]:
    fit = np.polynomial.Chebyshev.interpolate(function, degree, span)
    return list(np.polynomial.Polynomial.cast(fit).coef.astype(float))


def _rough_sigmoid(x: Vector) -> Vector:
    power = (x * -math.log2(math.e)).at_least(-64)
    twos = power.rounded()
    rest = _polynomial(power - twos, _fitted(np.exp2, 3, [-0.5, 0.5]))
    return x.choose("<", -44, 0, 1 / (rest * twos.power_of_two() + 1))


def _rough_step(exact: Callable[[float], float]) -> Callable[[Vector], Vector]:
    """A polynomial for a curve that is symmetric about (0, 1/2), and flat beyond ±4."""
    slope = np.vectorize(lambda square: (exact(square**0.5) - 0.5) / square**0.5)
    terms = _fitted(slope, 8, [0, 16])

    def step(x: Vector) -> Vector:
        x = _hardtanh(x, -4, 4)
        return x * _polynomial(x * x, terms) + 0.5

    return step


def _hardtanh(x: Vector, low: float = -1, high: float = 1) -> Vector:
    return x.at_least(low).at_most(high)


def _hardtanh_backward(gradient: Vector, x: Vector, low: float, high: float) -> Vector:
    return x.choose(">", low, x.choose("<", high, gradient, 0), 0)


def _leaky_relu_backward(gradient: Vector, x: Vector, slope: float, _: float = 0) -> Vector:
    return x.choose(">", 0, gradient, gradient * slope)


def _hardswish_backward(gradient: Vector, x: Vector) -> Vector:
    return x.choose("<=", -3, 0, x.choose(">=", 3, gradient, gradient * (x * (1 / 3) + 0.5)))


FORMULAS: dict[Any, Callable[..., Vector]] = {
    aten.add.Tensor: operator.add,
    aten.sub.Tensor: operator.sub,
    aten.mul.Tensor: operator.mul,
    aten.div.Tensor: operator.truediv,
    aten.div.Scalar: operator.truediv,
    aten.relu.default: lambda x: x.at_least(0),
    aten.threshold_backward.default: lambda gradient, x, edge: x.choose("<=", edge, 0, gradient),
    aten.leaky_relu.default: lambda x, slope=0.01: _leaky_relu_backward(x, x, slope),
    aten.leaky_relu_backward.default: _leaky_relu_backward,
    aten.sigmoid_backward.default: lambda gradient, gate: gradient * (1 - gate) * gate,
    aten.gelu.default: lambda x: x * _normal(x)[0],
    aten.gelu_backward.default: _gelu_backward,
    **_gated_by(_sigmoid),
    aten.hardtanh.default: _hardtanh,
    aten.hardtanh_backward.default: _hardtanh_backward,
    aten.hardswish.default: lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    aten.hardswish_backward.default: _hardswish_backward,
}


def formula_name(node: Node) -> Any:
    """Its key in the tables here, which has its keyword arguments' values if it has any."""
    return (node.target, *node.kwargs.values()) if node.kwargs else node.target


_rough_normal = _rough_step(NormalDist().cdf)
_rough_gelu_slope = _rough_step(lambda x: NormalDist().cdf(x) + x * NormalDist().pdf(x))

ROUGH_FORMULAS = FORMULAS | {
    aten.gelu.default: lambda x: x.at_least(-4) * _rough_normal(x),
    aten.gelu_backward.default: lambda gradient, x: gradient * _rough_gelu_slope(x),
    **_gated_by(_rough_sigmoid),
}
"""Quicker, and right to 0.001. Near 1, bfloat16 and bytes are no better than 0.002."""

_SERIES = aten.gelu.default, aten.gelu_backward.default, *_gated_by(_sigmoid)
LONG_FORMULAS = {table[each] for table in (FORMULAS, ROUGH_FORMULAS) for each in _SERIES}
