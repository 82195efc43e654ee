"""A limit on the memory that a checkpoint's settings allocate before its weights are checked."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ddl_torch.errors import InputError
from ddl_torch.io.files import limits

_TENSOR_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn}
# The minimum charge per tensor, so that millions of tiny layers also exceed the limit.
_MIN_TENSOR_BYTES = 1 << 15


class AllocationLimit(TorchFunctionMode):
    """A context that raises `InputError` once new tensors far exceed a checkpoint's size.

    Args:
        stored_bytes: The file's size. The limit is 8 times this, plus a fixed allowance.
    """

    def __init__(self, stored_bytes: int) -> None:
        super().__init__()
        self.remaining_bytes = 8 * stored_bytes + limits.EXPANSION_EXEMPT_BYTES

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if args and (func in _TENSOR_FACTORIES or func is torch.eye):
            shape = args if isinstance(args[0], int) else args[0]
            shape = (args[0], args[-1]) if func is torch.eye else shape
            self.remaining_bytes -= max(4 * math.prod(shape), _MIN_TENSOR_BYTES)
            if self.remaining_bytes < 0:
                raise InputError("its settings describe a model far larger than its weights.")
        return func(*args, **kwargs or {})
