"""Write src/gradsan/source/ops.json: what each op and layer saves for backward, and what it returns.

Nothing is read from documentation. Each op runs on PyTorch's own test samples, with one argument at a time
requiring grad, and saved-tensor hooks show which arguments its backward really unpacks.
"""

import inspect
import json
import warnings
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import islice
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import BinaryUfuncInfo, op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves

TABLE = Path(__file__).parents[1] / "src/gradsan/source/ops.json"
SAMPLES = 40
USUALLY = 0.7  # of the samples; the rest are corner cases, such as a broadcast that makes matmul copy
SKIPPED = ("_", "masked.", "sparse.", "signal.", "jiterator", "torch.ops", "nn.Lazy", "nn.Container", "resize")
SWAPPED = ("where", "F.embedding")  # their samples give the first two arguments in the other order
REDUCE_ALL = ("max", "min", "median", "nanmedian")  # without a dimension they return one tensor, and save more
SIGNATURES = torch.overrides.get_testing_overrides()


class Observations:
    """What one form of an op did, over its samples."""

    def __init__(self):
        self.runs = Counter()  # by the argument that required grad
        self.saves = Counter()  # by the argument that required grad, and what was saved
        self.returns = Counter()
        self.copies_strided = False
        self.dtypes = set()
        self.nodes = set()

    def row(self):
        saves, may_save = defaultdict(list), defaultdict(list)
        for (trigger, saved), count in sorted(self.saves.items()):
            (saves if count >= USUALLY * self.runs[trigger] else may_save)[saved].append(trigger)
        kinds = set(self.returns)
        shares = kinds & {"view", "pieces", "same"}
        if not shares:
            returns = self.returns.most_common(1)[0][0]
        elif shares == kinds and self.copies_strided:
            returns = "view-if-dense"
        elif shares != kinds or shares == {"same"}:
            returns = "maybe"
        else:
            returns = "pieces" if "pieces" in kinds else "view"
        row = {"returns": returns, "saves": saves, "may_save": may_save, "nodes": sorted(self.nodes)}
        row["dtype"] = next(iter(self.dtypes)) if len(self.dtypes) == 1 and self.dtypes != {"float"} else ""
        return {key: value for key, value in row.items() if value}


def memory(tensor):
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided and tensor.numel() else None


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def prepared(value, needs_grad):
    """A copy that is no leaf, so that in-place forms may write it."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_(needs_grad and value.is_floating_point()).clone()
    if type(value) in (list, tuple):
        return type(value)(prepared(item, needs_grad) for item in value)
    return value


def kind_of(result, first):
    outputs = tensors_in(result)
    if not outputs:
        return "value"
    if not isinstance(first, torch.Tensor) or memory(outputs[0]) != memory(first):
        return "new" if isinstance(result, torch.Tensor) else "tuple"
    return "same" if result is first else "view" if isinstance(result, torch.Tensor) else "pieces"


def observe(seen, call, args, kwargs, names, trigger, weights, writes):
    """Run once, with only `trigger` requiring grad."""
    args = [prepared(value, name == trigger) for name, value in zip(names, args, strict=False)]
    kwargs = {name: prepared(value, name == trigger) for name, value in kwargs.items()}
    for weight in weights:
        weight.requires_grad_(trigger == "weight")
    unpacked = set()

    def unpack(tensor):
        unpacked.add(memory(tensor))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), unpack):
        result = call(*args, **kwargs)
    outputs = tensors_in(result)
    if outputs and not outputs[0].numel():
        return
    seen.returns["new" if writes else kind_of(result, args[0] if args else None)] += 1
    seen.dtypes |= {"bool" if t.dtype == torch.bool else "int" if t.dtype == torch.long else "float" for t in outputs}
    if not (outputs and outputs[0].grad_fn):
        return
    if writes or not args or outputs[0] is not args[0]:
        seen.nodes.add(outputs[0].grad_fn.name())
    (outputs[0].abs() if outputs[0].is_complex() else outputs[0]).sum().backward()
    owners = {memory(outputs[0]): "result"} | {memory(weight): "weight" for weight in weights}
    for name, value in [*zip(names, args, strict=False), *kwargs.items()][writes:]:
        owners |= {memory(tensor): name for tensor in tensors_in(value)}
    seen.runs[trigger] += 1
    seen.saves.update((trigger, saved) for saved in {owners.get(at) for at in unpacked - {None}} - {None})


def observe_sample(forms, name, call, args, kwargs, params, weights=(), writes=False):
    names = [*params, *map(str, range(len(params), len(args)))]
    given = [key for key, value in [*zip(names, args, strict=False), *kwargs.items()] if tensors_in(value)]
    if any(not tensor.numel() or tensor.layout != torch.strided for tensor in tensors_in((args, kwargs))):
        return
    # With one tensor, an op often runs another overload: `x ** 2` does not save its result, and `x ** y` does.
    form = name if len(given) > 1 or name.startswith("nn.") else f"{name}/1"
    if name in REDUCE_ALL and len(args) == 1 and not kwargs:
        form = f"{name}/0"
    for trigger in [*given, *(["weight"] if weights else [])] or [""]:
        with suppress(Exception):  # a sample that this argument's gradient, or the in-place form, does not support
            observe(forms[form], call, args, kwargs, names, trigger, weights, writes)
    if not writes and args and isinstance(args[0], torch.Tensor) and forms[form].returns.keys() & {"view", "same"}:
        with suppress(Exception):  # `view` refuses where `reshape` copies
            strided = args[0].mT.contiguous().mT
            result = call(strided, *args[1:], **kwargs)
            forms[form].copies_strided |= kind_of(result, strided) == "new" and result.numel() > 0


def parameters_of(function):
    try:
        found = inspect.signature(SIGNATURES.get(function, function)).parameters.values()
    except (TypeError, ValueError):
        return ["input"]
    return [p.name for p in found if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "out"] or ["input"]


def short(name):
    return name.replace("nn.functional.", "F.")


def observe_op(forms, signatures, info):
    name = short(info.name)
    public, function = public_function(info.name), info.op
    if public is None or info.variant_test_name == "in_place":
        return
    params = ["input", *parameters_of(public)[1:]]
    samples = list(islice(info.sample_inputs("cpu", torch.float32), SAMPLES))
    calls = [((sample.input, *sample.args), sample.kwargs) for sample in samples]
    if name in SWAPPED:
        function, calls = public, [((args[1], args[0], *args[2:]), kwargs) for args, kwargs in calls]
    if isinstance(info, BinaryUfuncInfo):
        calls += [((args[0], 1.5), kwargs) for args, kwargs in calls]
    for args, kwargs in calls:
        if "inplace" in params and any(flag is True for flag in (kwargs.get("inplace"), *args[1:])):
            continue
        observe_sample(forms, name, function, args, kwargs, params)
        if "inplace" in params:
            observe_sample(forms, f"{name}_", function, args, kwargs | {"inplace": True}, params, writes=True)
        elif info.inplace_variant:
            observe_sample(forms, f"{name}_", info.inplace_variant, args, kwargs, params, writes=True)
    signatures[name] = signatures[f"{name}_"] = {"params": params}


def public_function(path):
    found = torch if hasattr(torch, path.split(".")[0]) else torch.Tensor
    for part in path.split("."):
        found = getattr(found, part, None)
    return found


def observe_layer(forms, signatures, layer, samples):
    name = f"nn.{layer.__name__}"
    params, settings = ["input", *parameters_of(layer.forward)[2:]], parameters_of(layer.__init__)[1:]
    for made_with, called_with in samples:
        for inplace in (False, True) if "inplace" in settings else (False,):
            module = layer(*made_with[0], **made_with[1])
            module.inplace = inplace
            weights = [weight for path, weight in module.named_parameters() if "bias" not in path]
            observe_sample(forms, name + "_" * inplace, module, *called_with, params, weights, inplace)
    signatures[name] = signatures[f"{name}_"] = {"params": params, "settings": settings}


def layer_samples():
    for info in module_db:
        inputs = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=False, training=True)
        pairs = [(sample.constructor_input, sample.forward_input) for sample in inputs[:SAMPLES]]
        yield info.module_cls, [((made.args, made.kwargs), (call.args, call.kwargs)) for made, call in pairs]
    # Common layers that PyTorch's list leaves out.
    images = ((torch.randn(2, 4, 4, 4),), {})
    dropouts = ("Dropout", "Dropout2d", "AlphaDropout", "FeatureAlphaDropout")
    for name in (*dropouts, "Flatten", "Identity", "Hardsigmoid", "RReLU"):
        yield getattr(torch.nn, name), [(((), {}), images)]
    yield torch.nn.Upsample, [(((None, 2), {}), images)]
    yield torch.nn.PixelShuffle, [(((2,), {}), images)]


def build(only=None):
    """The table, or its rows for the ops and layers named."""
    forms, signatures, aliases = defaultdict(Observations), {}, {}
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        for info in op_db:
            wanted = only is None or short(info.name) in only
            if wanted and not info.name.startswith(SKIPPED) and torch.float32 in info.supported_dtypes("cpu"):
                observe_op(forms, signatures, info)
                aliases |= {short(alias.name): short(info.name) for alias in info.aliases}
        for layer, samples in layer_samples():
            name = f"nn.{layer.__name__}"
            if (only is None or name in only) and not name.startswith(SKIPPED) and hasattr(torch.nn, layer.__name__):
                observe_layer(forms, signatures, layer, samples)
    rows = {form: signatures[form.partition("/")[0]] | seen.row() for form, seen in forms.items() if seen.returns}
    return dict(sorted(rows.items())), dict(sorted(aliases.items()))


if __name__ == "__main__":
    rows, aliases = build()
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(row)}" for name, row in rows.items())
    version = json.dumps(torch.__version__.split("+")[0])
    TABLE.write_text(f'{{"torch": {version},\n"aliases": {json.dumps(aliases)},\n"ops": {{\n{lines}\n}}}}\n')
