"""How the user's model is called."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn
from torch._compile import _disable_dynamo

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keeps `torch.compile` away from the function and all that it calls: the engine reads the autograd graph."""

    @_disable_dynamo  # torch.compiler.disable would import the compiler at once
    def in_eager_mode(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with torch.compiler.set_stance("force_eager"):
            return function(*args, **kwargs)

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # Importing the compiler takes seconds, and nothing is compiled without it.
        if "torch._dynamo" in sys.modules:
            return in_eager_mode(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def caller(model: Callable[..., Any], inputs: Any, unpack: bool) -> Callable[[Any], Any]:
    """A function that runs the model on the inputs, or on some of their rows."""
    if isinstance(inputs, Mapping | tuple | list):
        return partial(_unpacked if unpack else _packed, model)
    if unpack:
        raise ValueError(f"unpack=True takes a dict or a tuple of inputs, not a {type(inputs).__name__}; leave it out")
    return model


def _unpacked(model: Callable[..., Any], inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs)


def _packed(model: Callable[..., Any], inputs: Any) -> Any:
    """Only a failure tells a model that takes a dict from one that takes its entries."""
    try:
        return model(inputs)
    except (TypeError, AttributeError, ValueError, LookupError) as error:
        if not _fit_unpacked(model, inputs):
            raise
        raise ValueError(
            f"the model failed on a {type(inputs).__name__} as its one argument, and its entries fit the model's "
            "arguments; pass unpack=True"
        ) from error


def _fit_unpacked(model: Callable[..., Any], inputs: Any) -> bool:
    signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    try:
        _unpacked(signature.bind, inputs)
    except TypeError:
        return False
    return True
