"""GPUs for a build of torch that has none. They compute on the CPU, and refuse what CUDA refuses.

A tensor is on a GPU if its storage carries that GPU's number. A torch function mode sees every
operation, so it can pass the number on, and raise where devices are mixed or NumPy would read one.
The GPUs have a random generator of their own, and NCCL's sums are queued, as CUDA's are.

STAND_IN_GPUS is their count, and STAND_IN_BROKEN lists those that torch has no kernels for.
"""

import contextlib
import os

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_RANDOM = {"normal_", "normal", "multinomial", "bernoulli", "uniform_", "exponential_", "dropout"}
_RANDOM |= {"rand", "randn", "randint", "randperm", "rand_like", "randn_like"}
_COPIES = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}
_MIXED = "Expected all tensors to be on the same device, but found at least two devices"
_ASSERT = "CUDA error: device-side assert triggered"


class Gpus:
    current = 0
    has_faulted = False
    generator = torch.Generator()
    nccl = None
    queued = []  # noqa: RUF012


def gpu_count():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    present = int(os.environ["STAND_IN_GPUS"])
    if visible is None:
        return present
    return len(visible.split(",")) if visible else 0


def gpu_of(tensor):
    return getattr(tensor.untyped_storage(), "gpu", None)


def gpu_number(device):
    device = torch.device(device)
    if device.type != "cuda":
        return None
    return Gpus.current if device.index is None else device.index


def synchronize(device=None):
    while Gpus.queued:
        Gpus.queued.pop(0).wait()


def run_kernel(gpu):
    if gpu >= gpu_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    if str(gpu) in os.environ.get("STAND_IN_BROKEN", ""):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
    if Gpus.has_faulted:
        raise RuntimeError(_ASSERT)
    synchronize()


def tensors(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def mark_device(result, gpu):
    for tensor in tensors(result):
        tensor.untyped_storage().gpu = gpu
    return result


@contextlib.contextmanager
def own_generator():
    host_state = torch.get_rng_state()
    torch.set_rng_state(Gpus.generator.get_state())
    yield
    Gpus.generator.set_state(torch.get_rng_state())
    torch.set_rng_state(host_state)


def attribute(func, tensor):
    gpu, value = gpu_of(tensor), func(tensor)
    if gpu is None:
        return value
    answers = {"device": torch.device("cuda", gpu), "is_cuda": True, "is_cpu": False}
    return answers.get(getattr(func.__self__, "__name__", ""), mark_device(value, gpu))


def move(name, tensor, *args, copy=False, **kwargs):
    source, dtype = gpu_of(tensor), None
    if name != "to":
        target = gpu_number(name)
    elif args and isinstance(args[0], torch.Tensor):
        target, dtype = gpu_of(args[0]), args[0].dtype
    else:
        device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
        target = source if device is None else gpu_number(device)
    for gpu in {source, target} - {None}:
        run_kernel(gpu)
    return mark_device(tensor.to(dtype or tensor.dtype, copy=copy or source != target), target)


def compute(func, name, args, kwargs):
    operands = tensors((args, kwargs))
    gpus = {gpu_of(tensor) for tensor in operands} - {None}
    if kwargs.get("device") is not None:
        target = gpu_number(kwargs["device"])
        for gpu in (gpus | {target}) - {None}:
            run_kernel(gpu)
        with (
            own_generator() if target is not None and name in _RANDOM else contextlib.nullcontext()
        ):
            result = func(*args, **kwargs | {"device": "cpu"})
        is_shared = name in ("as_tensor", "asarray") and (gpus or {None}) != {target}
        return mark_device(result.clone() if is_shared else result, target)
    if not gpus:
        return func(*args, **kwargs)
    gpu = min(gpus)
    if name == "all_reduce":
        assert kwargs["group"] is Gpus.nccl, "a GPU's tensors belong in NCCL's group"
        return Gpus.queued.append(func(*args, **kwargs | {"async_op": True}))
    run_kernel(gpu)
    if name in ("numpy", "__array__"):
        if not kwargs.get("force"):
            raise TypeError(f"can't convert cuda:{gpu} device type tensor to numpy.")
        return func(*args, **kwargs).copy()
    if name in _COPIES:
        return func(*args, **kwargs)
    is_indexing = name in ("__getitem__", "__setitem__")
    checked = operands[:1] if is_indexing else operands
    if len(gpus) > 1 or any(gpu_of(tensor) is None and tensor.ndim for tensor in checked):
        raise RuntimeError(f"{_MIXED}, in {name}")
    try:
        with own_generator() if name in _RANDOM else contextlib.nullcontext():
            return mark_device(func(*args, **kwargs), gpu)
    except IndexError:
        if not is_indexing or len(operands) < 2:
            raise
        Gpus.has_faulted = True  # Only the kernel could see these indices.
        raise RuntimeError(_ASSERT) from None


class Mode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return attribute(func, *args)
        if name in ("to", "cpu", "cuda"):
            return move(name, *args, **kwargs)
        if name == "pin_memory":
            assert gpu_of(args[0]) is None, "only dense CPU tensors can be pinned"
            return args[0].clone()
        if name in ("size", "dim", "numel", "stride", "__len__", "__hash__", "_parse_to"):
            return func(*args, **kwargs)
        return compute(func, name, args, kwargs)


def _tag(storage):
    gpu = getattr(getattr(storage, "_untyped_storage", storage), "gpu", None)
    return None if gpu is None else f"cuda:{gpu}"


def _restore(storage, location):
    if not location.startswith("cuda"):
        return None
    run_kernel(gpu := gpu_number(location))
    storage.gpu = gpu
    return storage


def _new_group(backend, new_group=dist.new_group, **options):
    assert backend == "nccl"
    Gpus.nccl = new_group(backend="gloo", **options)
    return Gpus.nccl


def install():
    import torch._dynamo  # It would ask much more of a GPU as it loads.

    functions = {
        "is_available": lambda: gpu_count() > 0,
        "is_initialized": lambda: gpu_count() > 0,
        "device_count": gpu_count,
        "current_device": lambda: Gpus.current,
        "set_device": lambda device: setattr(Gpus, "current", gpu_number(device)),
        "get_device_name": lambda device=None: "Stand-in",
        "max_memory_allocated": lambda device=None: 0,
        "is_current_stream_capturing": lambda: False,
        "synchronize": synchronize,
        "manual_seed": Gpus.generator.manual_seed,
        "manual_seed_all": Gpus.generator.manual_seed,
        "default_generators": (Gpus.generator,),
        "get_rng_state": lambda device=None: Gpus.generator.get_state(),
        "set_rng_state": lambda state, device=None: Gpus.generator.set_state(state),
    }
    vars(torch.cuda).update(functions)
    dist.new_group = _new_group
    torch.serialization.register_package(1, _tag, _restore)
    Mode().__enter__()
