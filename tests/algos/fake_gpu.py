"""Lets torch's meta device, which has shapes but no data, stand in for a GPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

META = torch.device("meta")
aten = torch.ops.aten


class FakeGpu(TorchDispatchMode):
    """Fails on an operation that mixes devices, and lists in `waits` those for which the host would wait.

    `copied` counts the elements that go to the host. Whatever is read from the device is all ones.
    """

    def __init__(self):
        super().__init__()
        self.waits = []
        self.copied = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        is_on_device = any(one.is_meta for one in tensors)
        if operation is aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            self.waits += [] if kwargs.get("non_blocking") else [f"a copy from {args[0].device}"]
            if is_on_device:
                self.copied += args[0].numel()
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        elif is_on_device and operation is aten._local_scalar_dense.default:
            self.waits.append("item")
            self.copied += 1
            return 1
        elif is_on_device and operation is aten.nonzero.default:
            self.waits.append("nonzero")
            return args[0].new_empty((1, args[0].dim()), dtype=torch.int64)
        elif is_on_device and any(one.is_cpu and one.dim() for one in tensors):
            assert operation is aten.copy_.default, f"{operation} mixes tensors of the host and the device"
            self.waits.append("copy_")
            self.copied += args[0].numel() if args[0].is_cpu else 0
            return args[0]
        return operation(*args, **kwargs)
