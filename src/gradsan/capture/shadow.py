"""Running code as it is, while also computing what it would give had some tensors not changed.

This settles whether a change reaches a gradient where no node saved the tensor: in a checkpoint's recomputation, and
in a backward that reads `ctx` attributes. The program's own values and side effects stay exactly as they are.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gradsan.capture import memory, session
from gradsan.capture.ledgers import Save
from gradsan.capture.memory import Window
from gradsan.capture.operators import operator_of
from gradsan.capture.patching import hide_own_frames
from gradsan.capture.quiet import quiet
from gradsan.capture.snapshots import same, stand_in


class Twin(NamedTuple):
    """A storage as it should be, and the changed saves that make the real one differ."""

    storage: UntypedStorage
    causes: frozenset[Save]


class Shadow(TorchDispatchMode):
    def __init__(self, changed: list[Save]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._twins: WeakKeyDictionary[UntypedStorage, Twin] = WeakKeyDictionary()
        self.rewritten: WeakSet[UntypedStorage] = WeakSet()
        with quiet():
            for save in changed:
                live = save.unpack()
                self._set_twin(live, stand_in(save.snapshot, live), frozenset([save]))

    def right_values(self, tensor: Tensor) -> tuple[Tensor, tuple[Save, ...]] | None:
        """What the tensor should hold and who is to blame, or None if it holds just that."""
        with quiet():
            twin = self._twin(tensor)
            if twin is None or same(right := self._shadow(tensor), tensor):
                return None
            return right, tuple(twin.causes)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._run(func, args, kwargs or {})
        except BaseException as error:
            hide_own_frames(error)
            raise

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        causes = frozenset().union(*(twin.causes for tensor in inputs if (twin := self._twin(tensor))))
        if not causes or func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if func.namespace != "aten" or not all(map(memory.is_dense, inputs)):
            session.blind_spot("changed state was not followed through custom operators or tensor subclasses")
            return func(*args, **kwargs)
        operator = operator_of(func._schema)
        for target in operator.targets(args, kwargs) if operator else ():
            self.rewritten.add(target.untyped_storage())
            self._set_twin(target, None, causes)
        with _same_random_numbers(func, inputs, kwargs):
            try:
                right = func(*tree_map_only(Tensor, self._shadow, args), **tree_map_only(Tensor, self._shadow, kwargs))
            except (RuntimeError, IndexError):  # only the program's own values may fail it
                right = None
        result = func(*args, **kwargs)
        for should, does in zip(tree_leaves(right), tree_leaves(result), strict=False):
            if isinstance(should, Tensor) and should.shape == does.shape:
                if memory.is_dense(does) and self._twin(does) is None and not same(should, does):
                    self._set_twin(does, should, causes)
            elif should is not None and (isinstance(should, Tensor) or should != does):
                session.blind_spot("changed state was not followed into Python numbers or data-dependent shapes")
        return result

    def _twin(self, tensor: Tensor) -> Twin | None:
        return self._twins.get(tensor.untyped_storage()) if memory.is_dense(tensor) else None

    def _shadow(self, tensor: Tensor) -> Tensor:
        twin = self._twin(tensor)
        if twin is None:
            return tensor
        shadow = Window.of(tensor).on(twin.storage)
        return shadow.conj() if tensor.is_conj() else shadow

    def _set_twin(self, tensor: Tensor, values: Tensor | None, causes: frozenset[Save]) -> None:
        if not memory.is_dense(tensor) or (values is not None and values.shape != tensor.shape):
            return
        storage, known = tensor.untyped_storage(), self._twin(tensor)
        twin = Twin(known.storage, known.causes | causes) if known else Twin(storage.clone(), causes)
        self._twins[storage] = twin
        if values is not None:
            target = memory.unexpanded(self._shadow(tensor))
            target.copy_(values[tuple(slice(size) for size in target.shape)])


@contextmanager
def _same_random_numbers(func: Any, inputs: list[Tensor], kwargs: dict[str, Any]) -> Iterator[None]:
    """Leaves the generators as they were, so that the real op draws what its shadow drew."""
    device, generator = inputs[0].device, kwargs.get("generator")
    state = generator.get_state() if generator else None
    accelerators = [] if device.type == "cpu" else [device]
    random = torch.Tag.nondeterministic_seeded in func.tags
    with torch.random.fork_rng(accelerators, enabled=random, device_type=device.type if accelerators else "cuda"):
        yield
    if generator:
        generator.set_state(state)
