"""A pretend "cuda" that computes on the CPU, so that unchanged GPU branches run without a GPU.

A storage is marked as "on the device"; a TorchFunctionMode spreads the mark and applies CUDA's
rules. It raises on mixed devices, `.numpy()`, a generator of the other device, pinning a device
tensor, fused optimiser state with other strides, and a tensor of more than `MEMORY` bytes.

It does not test kernels, nvJPEG, streams, NCCL (gloo stands in), speed, torch.compile, CUDA's
autocast lists (the CPU's stand in), cuda:0 against cuda:1, or the inside of a backward pass.
"""

import contextlib
import threading
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
MEMORY = 2**25
_ANY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "is_set_to", "backward"}
_Generator, _autocast = torch.Generator, torch.autocast


def _tensors(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)


def _marked(tensor):
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "on_device")


def _mark(value):
    for tensor in _tensors(value):
        if tensor.layout == torch.strided:
            if tensor.untyped_storage().nbytes() > MEMORY:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate too much.")
            tensor.untyped_storage().on_device = True
    return value


def _is_cuda(device):
    return isinstance(device, int) or str(device).startswith("cuda")


def _moved(name, tensor, args, kwargs):
    options = {"memory_format": kwargs.pop("memory_format", torch.preserve_format)}
    was, copy = _marked(tensor), kwargs.pop("copy", False)
    if name != "to":
        goes, dtype = name == "cuda", None
    elif args and isinstance(args[0], torch.Tensor):
        goes, dtype = _marked(args[0]), args[0].dtype
    else:
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        goes = was if device is None else _is_cuda(device)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
    result = tensor.to(CPU, dtype, copy=copy or goes != was, **options)
    return _mark(result) if goes else result


class SecondDevice(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name in ("_parse_to", "device"):
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return _moved(name, args[0], args[1:], kwargs)
        given = list(_tensors((args, kwargs)))
        there = any(map(_marked, given))
        if name == "__get__" and there:
            facts = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if (asked := getattr(func.__self__, "__name__", "")) in facts:
                return facts[asked]
        if name in ("numpy", "__array__") and there and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "pin_memory":
            if there:
                raise RuntimeError("cannot pin a cuda tensor")
            return args[0].clone()
        if name == "record_stream":
            if not there:
                raise NotImplementedError("record_stream on a CPU tensor")
            return None

        if kwargs.get("device") is not None and str(kwargs["device"]) != "meta":
            there, kwargs["device"] = _is_cuda(kwargs["device"]), CPU
            if name in ("as_tensor", "asarray") and not (given and _marked(given[0]) == there):
                result = func(*args, **kwargs).clone()  # It would share the host's memory.
                return _mark(result) if there else result
        elif name in ("__getitem__", "__setitem__"):  # CPU indices may index a device tensor.
            if not _marked(args[0]) and any(_marked(t) and t.ndim for t in _tensors(args[1])):
                raise RuntimeError("indices should be either on cpu or on the same device")
            there = _marked(args[0])
        elif name in _ANY_MIX:
            there = name == "copy_" and _marked(args[0])
        elif there:
            # Scalars on the CPU may join in, but not as what is written to.
            written = given[0] if name.endswith("_") and not name.endswith("__") else None
            if any(not _marked(t) and (t.ndim or t is written) for t in given):
                raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        generator = kwargs.get("generator")
        if generator is not None and isinstance(generator, _DeviceGenerator) != there:
            raise RuntimeError(f"{name}: the generator is of another device")
        if name.startswith("_fused_") and there:  # ATen/native/ForeachUtils.h
            lists = [
                a for a in args if isinstance(a, list) and a and a[0].shape == args[0][0].shape
            ]
            for group in zip(*lists, strict=True):
                kinds = {
                    tuple(s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1)
                    for t in group
                }
                if len(kinds) > 1:
                    raise RuntimeError(f"{name}: must have same dtype, device, and layout")
        result = func(*args, **kwargs)
        return _mark(result) if there else result


class _DeviceGenerator(_Generator):
    pass


class _AnyGenerator(type):
    def __call__(cls, device="cpu"):
        return _DeviceGenerator() if _is_cuda(device) else _Generator()

    def __instancecheck__(cls, value):
        return isinstance(value, _Generator)


class _Autocast(_autocast):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu" if device_type == "cuda" else device_type, *args, **kwargs)


def install(bf16=True):
    """For good, in this thread and in those that start later. `bf16=False` is a T4."""
    import torch._dynamo  # Before the patches: these look at the real torch as they load.
    import torchvision.io

    def nothing(*_, **__):
        return contextlib.nullcontext()

    stream, run = mock.Mock(), threading.Thread._bootstrap_inner
    decode, group = torchvision.io.decode_jpeg, torch.distributed.init_process_group
    vars(torch.cuda).update(
        dict.fromkeys(["stream", "device", "set_device", "synchronize"], nothing),
        Stream=type("Stream", (), {"__new__": lambda *_, **__: stream}),  # Annotations need a type.
        current_stream=lambda *_: torch.Stream(device="cpu"),
        is_current_stream_capturing=lambda: False,
        is_bf16_supported=lambda including_emulation=True: bf16 or including_emulation,
        get_rng_state=lambda *_: torch.zeros(16, dtype=torch.uint8),
        set_rng_state=lambda state, *_: None,
    )
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.Generator, torch.autocast = _AnyGenerator("Generator", (), {}), _Autocast
    torchvision.io.decode_jpeg = lambda files, device="cpu": [i.to(device) for i in decode(files)]
    torch.distributed.init_process_group = lambda backend, *a, **k: group("gloo", *a, **k)

    def in_thread(self):
        with SecondDevice():
            run(self)

    threading.Thread._bootstrap_inner = in_thread
    SecondDevice().__enter__()
