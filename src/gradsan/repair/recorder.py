"""In the program's processes: records a trial's numbers from the first fault on, and stops it a few steps later."""

import atexit
import json
import os
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import cache
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from gradsan.engine import compat
from gradsan.engine.patching import Patches, transparent
from gradsan.engine.program import graph
from gradsan.engine.values.quiet import quiet
from gradsan.engine.values.weak_table import WeakTable
from gradsan.model.errors import GradsanError
from gradsan.repair import module_calls, overlay, records, repeatable
from gradsan.repair.isolation import stopping
from gradsan.repair.records import Kind, Record, Sketch

if TYPE_CHECKING:
    from gradsan.watching.watcher import Watcher

_PROJECTIONS = 4
_CHUNK = 1 << 16  # elements that are sketched at a time, which bounds the memory
_BACKWARDS_PER_STEP = 16  # at most, for gradient accumulation and optimizers that seldom step

_Named = Iterable[tuple[str, Tensor | None]]


def start(watcher: "Watcher") -> None:
    """What each process of a trial calls once it is watched."""
    folder = Path(os.environ[overlay.FOLDER])
    (folder / f"{os.getpid()}{stopping.WATCHED}").touch()
    repeatable.install(folder)
    module_calls.start(folder)
    _Recorder(watcher, folder, int(os.environ[records.STEPS])).install()


@cache
def _directions() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_PROJECTIONS, _CHUNK, generator=generator, dtype=torch.float64, device="cpu")


def sketch(tensor: Tensor) -> Sketch:
    """The tensor's norm, its count of infinities and NaNs, and its projections."""
    local = getattr(tensor, "_local_tensor", tensor).detach()  # this rank's shard of a DTensor
    if local.layout is not torch.strided or local.is_nested:
        local = (local.coalesce() if local.is_sparse else local).values()
    flat = (torch.view_as_real(local.resolve_conj()) if local.is_complex() else local).reshape(-1)
    squares, nonfinite, projections = 0.0, 0, torch.zeros(_PROJECTIONS, dtype=torch.float64, device="cpu")
    scales = random.Random(0)
    for part in flat.split(_CHUNK):
        values = part.cpu().double()
        nonfinite += values.numel() - int(values.isfinite().sum())
        values = values.nan_to_num(0.0, 0.0, 0.0)
        squares += float(values @ values)
        signs = projections.new_tensor(scales.choices((-1.0, 1.0), k=_PROJECTIONS))
        projections += signs * (_directions()[:, : len(values)] @ values)
    return [squares**0.5, nonfinite, *projections.tolist()]


class _Recorder:
    """Appends a sketch of the losses, gradients, weights and buffers to this process's file at each step."""

    def __init__(self, watcher: "Watcher", folder: Path, steps: int) -> None:
        self._watcher, self._folder, self._steps = watcher, folder, steps
        self._backwards = self._earlier_backwards = records.last_backward_of_ended(folder)
        self._findings = self._last_fault = 0
        self._is_recording = False
        self._file: Path | None = None
        self._optimizers: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._modules = WeakTable()
        self._leaves: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._optimizer_numbers, self._module_numbers = count(1), count(1)
        self._leaves_by_shape: Counter[tuple[int, ...]] = Counter()
        self._steps_taken: Counter[int] = Counter()
        self._steps_since_fault: Counter[int] = Counter()

    def install(self) -> None:
        """Follows backward calls, optimizers and buffers for the rest of the process."""
        patches = Patches()
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.wrap(torch.autograd, "grad", self._grad)
        patches.wrap(Optimizer, "add_param_group", self._add_param_group)
        register_optimizer_step_post_hook(transparent(self._after_step))
        nn.modules.module.register_module_buffer_registration_hook(transparent(self._on_buffer))
        atexit.register(lambda: (self._folder / f"{records.ENDED}{self._backwards}").touch())

    def _add_param_group(self, original: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        if optimizer not in self._optimizers:
            self._optimizers[optimizer] = next(self._optimizer_numbers)
        original(optimizer, *args, **kwargs)

    def _on_buffer(self, module: nn.Module, name: str, buffer: Tensor | None) -> None:
        if module not in self._modules:
            self._modules[module] = f"{type(module).__name__} {next(self._module_numbers)}"

    def _backward(self, original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        original(tensors, *args, **kwargs)
        if self._count_backward():
            roots = [root for root in _sequence(tensors) if isinstance(root, Tensor)]
            held = [pair for optimizer in list(self._optimizers) for pair in self._weights_of(optimizer)]
            loose = self._loose_leaves(roots, {id(weight) for _, weight in held})
            self._record(Kind.LOSS, ((f"loss {number}", root) for number, root in enumerate(roots, 1)))
            self._record(Kind.GRADIENT, ((name, weight.grad) for name, weight in (*held, *loose)))
            self._record(Kind.WEIGHT, loose)
            self._finish_backward()

    def _grad(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        gradients = original(*args, **kwargs)
        if self._count_backward():
            given = gradients.values() if isinstance(gradients, dict) else gradients
            self._record(Kind.GRADIENT, ((f"result {n} of autograd.grad", g) for n, g in enumerate(given, 1)))
            self._finish_backward()
        return gradients

    def _count_backward(self) -> bool:
        """Counts a backward call that has returned, and tells whether to record it.

        Ranks learn of each other's faults from the folder, and so stop together.
        """
        if compat.graph_task_id() != -1 or compat.transforms_are_on() or torch.compiler.is_compiling():
            return False
        self._backwards += 1
        if self._backwards == self._earlier_backwards + 1:
            (self._folder / stopping.TRAINING).touch()
        if len(self._watcher.findings) > self._findings:
            self._findings = len(self._watcher.findings)
            (self._folder / f"{records.FAULT}{self._backwards}").touch()
        faults = records.faults(self._folder)
        if faults and max(faults) != self._last_fault:
            self._last_fault = max(faults)
            self._steps_since_fault.clear()
        self._is_recording = bool(faults) and self._backwards >= min(faults)
        return self._is_recording

    def _finish_backward(self) -> None:
        self._record(Kind.BUFFER, self._buffers())
        if self._backwards - self._last_fault >= self._steps * (_BACKWARDS_PER_STEP if self._optimizers else 1):
            stopping.stop_here(self._folder)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        number = self._optimizers.get(optimizer, 0)
        self._steps_taken[number] += 1
        if not self._is_recording:
            return
        moment = f"step {self._steps_taken[number]}" + (f" of optimizer {number}" if number != 1 else "")
        weights = list(self._weights_of(optimizer))
        self._record(Kind.STEP_GRADIENT, ((name, weight.grad) for name, weight in weights), moment)
        self._record(Kind.STEP_WEIGHT, weights, moment)
        self._steps_since_fault[number] += int(self._backwards >= self._last_fault)
        if min(self._steps_since_fault.values()) >= self._steps:
            stopping.stop_here(self._folder)

    def _weights_of(self, optimizer: Optimizer) -> Iterator[tuple[str, Tensor]]:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        number = self._optimizers.get(optimizer, 0)
        return ((f"parameter {n} of optimizer {number}", weight) for n, weight in enumerate(weights, 1))

    def _loose_leaves(self, roots: list[Tensor], held: set[int]) -> list[tuple[str, Tensor]]:
        """The leaves that no optimizer holds. They are numbered by value, since a patch may reorder the graph."""
        reached = (getattr(node, "variable", None) for node in graph.nodes_below(roots))
        leaves = [leaf for leaf in reached if leaf is not None and id(leaf) not in held and _is_readable(leaf)]
        with quiet():
            for leaf in sorted((leaf for leaf in leaves if leaf not in self._leaves), key=sketch):
                shape = tuple(leaf.shape)
                self._leaves_by_shape[shape] += 1
                self._leaves[leaf] = f"leaf {self._leaves_by_shape[shape]} of shape {list(shape)}"
        return [(self._leaves[leaf], leaf) for leaf in leaves]

    def _buffers(self) -> _Named:
        for module, owner in list(self._modules.items()):
            yield from ((f"`{name}` of {owner}", buffer) for name, buffer in module._buffers.items())

    def _record(self, kind: Kind, tensors: _Named, moment: str = "") -> None:
        try:
            with quiet():
                sketches = {name: sketch(each) for name, each in tensors if each is not None and _is_readable(each)}
        except Exception as error:  # it ends the trial, and must not pass for the program's own
            raise GradsanError(f"gradsan failed to read the numbers that it compares: {error!r}") from error
        self._file = self._file or self._folder / (self._process_name() + records.SUFFIX)
        if sketches:
            record = Record(kind, moment or f"backward {self._backwards}", self._backwards, sketches)
            with self._file.open("a") as file:
                file.write(json.dumps(asdict(record)) + "\n")

    def _process_name(self) -> str:
        name = f"rank {torch.distributed.get_rank()}" if compat.is_distributed() else repeatable.process_label()
        stage = f" after backward {self._earlier_backwards}" if self._earlier_backwards else ""
        return name.replace(":", "-") + stage


def _is_readable(tensor: Tensor) -> bool:
    """Whether the tensor has values. A lazy one has none yet, and FSDP frees them."""
    if tensor.is_meta or nn.parameter.is_lazy(tensor) or tensor.is_quantized:
        return False
    is_plain = tensor.layout is torch.strided and type(tensor) in (Tensor, nn.Parameter) and not tensor.is_nested
    return not is_plain or tensor.untyped_storage().nbytes() > 0


def _sequence(tensors: Any) -> Iterable[Any]:
    return tensors if isinstance(tensors, list | tuple) else [tensors]
