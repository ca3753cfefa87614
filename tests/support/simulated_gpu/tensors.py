"""Makes tensors behave as if they were on a device: `Calls` sees torch's Python calls, and `Ops` the ops below them."""

import contextlib
import itertools
import types

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from prefetch.transport.stand_ins import Watched

from . import memory
from .copies import account_for_copy
from .memory import CPU, adopt, blocks_of, device_of, is_wrapper
from .state import DEVICES, gpu
from .streams import current_stream

Tensor, CpuGenerator = torch.Tensor, torch.Generator

# Their results' values or sizes must reach the host.
_SYNCING = {
    *("_local_scalar_dense", "equal", "allclose", "is_nonzero", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# A GPU adds up products of half precision in float32. So does the CPU, but a hundred times as slowly as this way.
_PRODUCTS = {"convolution", "convolution_backward", "addmm", "mm", "bmm"}
_LARGEST_FILLED = 256 << 20


class _Call:
    device = None  # Where the Python call in progress makes tensors from nothing.
    is_moving = False


@contextlib.contextmanager
def _in_call(**values):
    before = {name: getattr(_Call, name) for name in values}
    for name, value in values.items():
        setattr(_Call, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(_Call, name, value)


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def _resolved(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", gpu.index_of(device)) if device.type == "cuda" else device


class _DeviceGenerator(CpuGenerator):
    device = None


class _AnyGenerator(type):
    def __instancecheck__(cls, value):
        return isinstance(value, CpuGenerator)

    def __call__(cls, device="cpu"):
        if _resolved(device).type != "cuda":
            return CpuGenerator(device)
        generator = _DeviceGenerator()
        generator.device = _resolved(device)
        return generator


Generator = _AnyGenerator("Generator", (), {})
default_generators = tuple(Generator(index) for index in range(DEVICES))


def _written(func, args, kwargs):
    given = {**dict(zip((argument.name for argument in func._schema.arguments), args)), **kwargs}
    names = [
        argument.name for argument in func._schema.arguments if argument.alias_info and argument.alias_info.is_write
    ]
    return tensors_in(given.get(name) for name in names)


class Ops(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = tensors_in((*args, *kwargs.values()))
        if any(map(is_wrapper, inputs)):
            return NotImplemented  # The subclass takes it apart, and the parts come here.
        if _Call.is_moving or func.is_view or func._opname == "set_":
            return func(*args, **kwargs)
        blocks = [blocks_of(tensor) for tensor in inputs]
        devices = {block.device for some in blocks for block in some}
        if not devices and (inputs or _Call.device is None):
            return func(*args, **kwargs)
        name = func._opname
        if name == "copy_":
            result = func(*args, **kwargs)
            account_for_copy(args[1], args[0], args[2] if len(args) > 2 else kwargs.get("non_blocking"))
            return result
        device = next(iter(devices), _Call.device)
        on_host = [tensor for tensor, some in zip(inputs, blocks) if not some and tensor.dim()]
        # A tensor on a device may be indexed by one on the host, at the cost of a copy.
        indices = tensors_in(args[1]) if name in _INDEXING else []
        if len(devices) > 1 or any(all(tensor is not index for index in indices) for tensor in on_host):
            found = sorted({str(device_of(tensor)) for tensor in inputs})
            raise RuntimeError(f"Expected all tensors to be on the same device, but {func} found {found}")
        if torch.Tag.nondeterministic_seeded in func.tags:
            return self._run(func, device, blocks, args, kwargs, is_random=True)
        result = self._run(func, device, blocks, args, kwargs)
        if name in _SYNCING or on_host or any(index.dtype == torch.bool for index in indices):
            current_stream(device).synchronize()
        return result

    def _run(self, func, device, blocks, args, kwargs, is_random=False):
        with _drawing_on(device, kwargs.get("generator")) if is_random else contextlib.nullcontext():
            result = _in_float32(func, args, kwargs) if func._opname in _PRODUCTS else func(*args, **kwargs)
        made = [tensor for tensor in tensors_in([result]) if not blocks_of(tensor)]
        for tensor in made:
            adopt(tensor, device)
        if "empty" in func._opname:
            for storage in (storage for tensor in made for storage in memory.storages_of(tensor)):
                if storage.nbytes() <= _LARGEST_FILLED:
                    memory.bytes_of(storage).fill(memory.GARBAGE)
        elif made or func._schema.is_mutable or not tensors_in([result]):
            gpu.use("op")
            written = made + (_written(func, args, kwargs) if func._schema.is_mutable else [])
            reads = [] if func._opname.endswith("_like") or func._opname.startswith("new_") else blocks
            memory.run_on(device, itertools.chain(*reads), [block for tensor in written for block in blocks_of(tensor)])
        return result


def _in_float32(func, args, kwargs):
    dtype = args[0].dtype
    if (
        dtype not in (torch.float16, torch.bfloat16)
        or any(tensor.dtype != dtype for tensor in tensors_in(args))
        or kwargs
    ):
        return func(*args, **kwargs)
    return tree_map_only(Tensor, lambda made: made.to(dtype), func(*tree_map_only(Tensor, Tensor.float, args)))


def _autocast():
    """CUDA's autocast does not see tensors that are really on the CPU, so the CPU's takes its place."""
    if not torch.is_autocast_enabled("cuda"):
        return contextlib.nullcontext()
    return torch.autocast("cpu", torch.get_autocast_dtype("cuda"))


@contextlib.contextmanager
def _drawing_on(device, generator):
    """Ops on a device draw from its generator, and leave the CPU's alone."""
    if generator is not None:
        yield
        return
    own, cpu = default_generators[device.index], torch.default_generator
    before = cpu.get_state()
    cpu.set_state(own.get_state())
    try:
        yield
    finally:
        own.set_state(cpu.get_state())
        cpu.set_state(before)


def _move(tensor, device, dtype=None, non_blocking=False, layout=None, copy=False):
    origin, layout = device_of(tensor), layout or torch.preserve_format
    if device == origin or "cuda" not in (device.type, origin.type) or device.type == "meta":
        return tensor.to(CPU if device.type == "cuda" else device, dtype, copy=copy, memory_format=layout)
    if tensor.layout == torch.jagged:
        parts = (_move(part, device, None, non_blocking) for part in (tensor.values(), tensor.offsets()))
        return torch.nested.nested_tensor_from_jagged(*parts).to(dtype=dtype)
    with _in_call(is_moving=True):
        moved = tensor.to(dtype=dtype, copy=True, memory_format=layout)
    if device != CPU:
        adopt(moved, device)
    elif non_blocking:
        memory.pin(moved)
    account_for_copy(tensor, moved, non_blocking)
    return moved


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (device_of(args[0]), args[0].dtype, *args[1:])
    device, *rest = torch._C._nn._parse_to(*args, **kwargs)
    if device is None and not blocks_of(tensor):
        return tensor.to(*args, **kwargs, **({"copy": True} if copy else {}))
    return _move(tensor, device_of(tensor) if device is None else _resolved(device), *rest, copy)


def _cuda(tensor, device=None, non_blocking=False, memory_format=None):
    return _move(tensor, _resolved("cuda" if device is None else device), None, non_blocking, memory_format)


def record_stream(tensor, stream):
    gpu.use("record_stream")
    if not blocks_of(tensor) or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise NotImplementedError("Could not run 'aten::record_stream' with arguments from this backend")
    blocks_of(tensor)[0].recorded.add(stream)


def _as_subclass(tensor, kind):
    with without_modes():  # noqa: F821
        return original(tensor, kind)  # noqa: F821


# An older torch's own fails under a dispatch mode. This one has to pass for torch's, or nothing would be recorded.
as_subclass = types.FunctionType(
    _as_subclass.__code__,
    {"__name__": "torch", "original": Tensor.as_subclass, "without_modes": _disable_current_modes},
    "as_subclass",
)


def fails_to_subclass():
    try:
        with Ops():
            torch.empty(1).as_subclass(Tensor)
    except RuntimeError:
        return True
    return False


def group_by_device(lists, with_indices=False, *, group=torch._C._group_tensors_by_device_and_dtype):
    """The optimizers ask C++ where their tensors are, and would move the loss scale to the host that it names."""
    return {(device_of(found[0][0][0]), dtype): found for (_, dtype), found in group(lists, with_indices).items()}


def _pin_memory(tensor, device=None):
    if blocks_of(tensor):
        raise RuntimeError("cannot pin a tensor that is on a GPU; only dense CPU tensors can be pinned")
    return tensor if memory.is_pinned(tensor) else memory.pin(tensor.clone())


def _no_numpy(tensor, *_, **__):
    raise TypeError(f"can't convert {device_of(tensor)} device type tensor to numpy. Use Tensor.cpu() first.")


_FOR_ANY_TENSOR = {
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.pin_memory: _pin_memory,
    Tensor.is_pinned: memory.is_pinned,
}
_FOR_DEVICE_TENSORS = {
    Tensor.device.__get__: device_of,
    Tensor.is_cuda.__get__: lambda tensor: True,
    Tensor.is_cpu.__get__: lambda tensor: False,
    Tensor.get_device: lambda tensor: device_of(tensor).index,
    Tensor.cpu: lambda tensor, memory_format=None: _move(tensor, CPU, layout=memory_format),
    Tensor.tolist: lambda tensor: _move(tensor, CPU).tolist(),
    Tensor.__repr__: lambda tensor, **_: f"{_move(tensor, CPU)!r} on {device_of(tensor)}",
    Tensor.__deepcopy__: lambda tensor, memo: tensor.detach().clone().requires_grad_(tensor.requires_grad),
    Tensor.numpy: _no_numpy,
    Tensor.__array__: _no_numpy,
}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


class Calls(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        stand_in = next((kind for kind in types if issubclass(kind, Watched)), None)
        if stand_in and torch._C._is_torch_function_enabled():
            with self:  # A real device is there for a subclass's own calls too.
                return stand_in.__torch_function__(func, types, args, kwargs)
        if func in _FOR_ANY_TENSOR:
            return _FOR_ANY_TENSOR[func](*args, **kwargs)
        first = args[0] if args and isinstance(args[0], Tensor) else next(iter(tensors_in(args[:1])), None)
        origin = CPU if first is None else device_of(first)
        if origin != CPU and func in _FOR_DEVICE_TENSORS:
            return _FOR_DEVICE_TENSORS[func](*args, **kwargs)
        if kwargs.get("pin_memory"):
            return memory.pin(func(*args, **{**kwargs, "pin_memory": False}))
        device = origin if kwargs.get("device") is None else _resolved(kwargs["device"])
        if kwargs.get("generator") is not None and kwargs["generator"].device.type != device.type:
            found = kwargs["generator"].device.type
            raise RuntimeError(f"Expected a '{device.type}' device type for generator but found '{found}'")
        if "cuda" not in (device.type, origin.type) or func is torch._C._nn._parse_to:
            return func(*args, **kwargs)
        if device.type == "cuda" and "device" in kwargs:
            kwargs = {**kwargs, "device": CPU}
        if func in _FROM_DATA:
            return _move(func(*args, **kwargs), device)
        if device == origin or first is None:
            with _in_call(device=device), _autocast():
                return func(*args, **kwargs)
        with _in_call(is_moving=True):  # Such as zeros_like(tensor, device=another).
            made = func(*args, **kwargs)
        return adopt(made, device) if device.type == "cuda" else made
