"""Weights that come from a seed, and of which all layers share one layer's.

A step then does a real model's arithmetic and reads as many bytes, since a layer is many times the
size of the GPU's L2 cache. But a 7B shape takes 1 GB, so nine servers fit on one GPU.
"""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def shared_layers() -> Iterator[None]:
    first: dict[tuple[type, torch.Size], torch.Tensor] = {}

    def share(module: torch.nn.Module, _name: str, parameter: torch.Tensor | None) -> None:
        if parameter is not None and parameter.dim() == 2:
            parameter.data = first.setdefault((type(module), parameter.shape), parameter.data)

    with torch.nn.modules.module.register_module_parameter_registration_hook(share):
        yield


def fill(model: torch.nn.Module) -> None:
    """An engine's dummy weights are too small for the cache to show in the result."""
    for name, parameter in model.named_parameters():
        weight = parameter.data
        if name.endswith("weight") and weight.dim() == 1:
            weight.fill_(1)
        elif name.endswith("weight"):
            generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
            spread = 1 if "embed" in name else weight.shape[1] ** -0.5
            weight.normal_(0, spread, generator=generator)


def sglang_plugin() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def load(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with shared_layers():
            model = original(*arguments, **keywords)
        fill(model)
        return model

    loader = "sglang.srt.model_loader.loader.DummyModelLoader.load_model"
    HookRegistry.register(loader, load, HookType.AROUND)
