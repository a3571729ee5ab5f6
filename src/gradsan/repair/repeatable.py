"""In the program's processes: makes the runs of one `gradsan fix` give the same numbers."""

import functools
import gc
import json
import multiprocessing
import numbers
import os
import random
import sys
import warnings
import zlib
from collections import Counter
from collections.abc import Callable
from ctypes import py_object, pythonapi
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.utils.deterministic

from gradsan.source.owners import Owner, owner

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")
_SUFFIX = ".seeds"
_SEEDS_PER_FUNCTION = 1_000  # a data set may seed itself for each sample
_TORCH_SEEDERS = ("torch.random", "torch.cuda.random")


def process_label() -> str:
    """A name for this process that is the same in each run, and differs between ranks."""
    ranks = [f"{name}={os.environ[name]}" for name in _RANK_VARIABLES if name in os.environ]
    name = multiprocessing.current_process().name
    return " ".join(ranks if ranks and name == "MainProcess" else [*ranks, name])


def install(folder: Path) -> None:
    """Makes this process repeatable. `folder` is the run's, and its neighbours are those of the earlier runs."""
    _seed_generators()
    _fix_order_of_sums()
    _replay_seeds(_Seeds(folder))


def _seed_generators() -> None:
    """Seeds Python, NumPy and PyTorch. The program's own seeds come later, and win."""
    seed = zlib.crc32(process_label().encode())
    random.seed(seed)
    torch.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
        numpy.random.bit_generator.randbits = random.Random(seed).getrandbits  # what `default_rng()` draws from


def _fix_order_of_sums() -> None:
    """Switches on deterministic algorithms, and keeps them on. An operator that has none still runs."""
    switch = torch.use_deterministic_algorithms

    @functools.wraps(switch)
    def keep_on(mode: bool, *, warn_only: bool = False) -> None:
        switch(True, warn_only=warn_only or not mode)

    torch.set_deterministic_debug_mode("warn")  # as `switch` does, which takes a second to import the compiler
    torch.use_deterministic_algorithms = keep_on
    warnings.filterwarnings("ignore", ".* does not have a deterministic implementation")
    flags: Any = torch.utils.deterministic
    flags.fill_uninitialized_memory = False  # it would put NaNs into every `torch.empty`
    cudnn: Any = torch.backends.cudnn
    cudnn.deterministic, cudnn.benchmark = True, False
    type(cudnn).benchmark = False  # in place of the property, so that the program's setting stays in Python


class _Seeds:
    """The seeds that the program gave in this run, and in the earlier ones."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._calls: Counter[str] = Counter()
        self._earlier: dict[str, set[int | float | str]] = {}
        for file in folder.parent.glob("*/*" + _SUFFIX):
            for line in file.read_text().split("\n")[:-1] if file.parent != folder else ():
                call, seed = json.loads(line)
                self._earlier.setdefault(call, set()).add(seed)

    def replayed(self, seed: Any, frame: FrameType | None) -> Any:
        """What the same call was given in the earlier runs. A patch moves lines, so it is known by its function."""
        if not (frame := _seeding_frame(frame)) or not isinstance(seed, numbers.Integral | float | str | None):
            return seed
        function = f"{process_label()} {frame.f_code.co_filename} {frame.f_code.co_qualname}"
        self._calls[function] += 1
        if self._calls[function] > _SEEDS_PER_FUNCTION:
            return seed
        call = f"{function} {self._calls[function]}"
        if len(earlier := self._earlier.get(call, ())) == 1:  # with more, two processes went by one name
            return next(iter(earlier))
        seed = int.from_bytes(os.urandom(4)) if seed is None else seed
        with (self._folder / f"{os.getpid()}{_SUFFIX}").open("a") as file:
            file.write(json.dumps([call, seed], default=int) + "\n")
        return seed


def _seeding_frame(frame: FrameType | None) -> FrameType | None:
    """The program's call that gives a seed. None for the seeds that PyTorch draws, in which a change must show."""
    while frame and frame.f_globals.get("__name__") in ("random", __name__):
        frame = frame.f_back
    if frame and frame.f_globals.get("__name__") in _TORCH_SEEDERS:
        while frame and owner(frame.f_code.co_filename) is Owner.TORCH:
            frame = frame.f_back
    return frame if frame and owner(frame.f_code.co_filename) in (Owner.PROJECT, Owner.LIBRARY) else None


def _replay_seeds(seeds: _Seeds) -> None:
    """Replays each seed where a generator takes it, so that it may come from the clock, a process id or anywhere."""

    def replaying(function: Callable[..., Any], position: int, keyword: str = "seed") -> Callable[..., Any]:
        @functools.wraps(function, updated=())
        def seed_as_before(*args: Any, **kwargs: Any) -> Any:
            given = args[position] if len(args) > position else kwargs.pop(keyword, None)
            return function(*args[:position], seeds.replayed(given, sys._getframe()), *args[position + 1 :], **kwargs)

        return seed_as_before

    def seed_at_random(generator: torch.Generator) -> int:
        return generator.manual_seed(int.from_bytes(os.urandom(7))).initial_seed()

    random.seed = replaying(random.seed, 0, "a")
    random.Random.seed = replaying(random.Random.seed, 1, "a")  # type: ignore[method-assign]
    _set_methods(torch.Generator, manual_seed=replaying(torch.Generator.manual_seed, 1), seed=seed_at_random)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed = replaying(numpy.random.seed, 0)
        numpy.random.default_rng = replaying(numpy.random.default_rng, 0)
        for name, keyword in (("RandomState", "seed"), ("SeedSequence", "entropy"), ("PCG64", "seed")):
            original = getattr(numpy.random, name)
            setattr(numpy.random, name, _stand_in(original, replaying(original, 0, keyword)))


def _set_methods(built_in: type, **methods: object) -> None:
    """Replaces methods of a type that is written in C, which `setattr` refuses."""
    gc.get_referents(vars(built_in))[0].update(methods)
    pythonapi.PyType_Modified(py_object(built_in))


def _stand_in(original: type, construct: Callable[..., Any]) -> type:
    """A class that passes for `original`, and whose call is `construct`. Its own subclasses are ordinary ones."""

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return construct(*args, **kwargs) if cls is stand_in else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original) if cls is stand_in else super().__instancecheck__(instance)

    stand_in = StandIn(original.__name__, (original,), {"__module__": "numpy.random"})
    return stand_in
