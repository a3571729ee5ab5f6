"""Every private name of PyTorch's that gradsan uses, and every attribute that it replaces.

The first watch imports this file, which refuses a PyTorch that lacks a name. A missing `Target` is a blind spot.
"""

import sys
from functools import cache, partial, reduce
from operator import attrgetter, or_
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
import torch._subclasses.fake_tensor
import torch.optim.optimizer as optimizers
import torch.utils._python_dispatch
import torch.utils._pytree
import torch.utils.checkpoint

from gradsan.model.errors import GradsanError

# Before it, a node can't be given a hook while it runs, which is how a fault is told from a harmless write.
OLDEST_TORCH = "2.5"


@cache
def is_at_least(release: str) -> bool:
    return torch.__version__ >= f"{release}.dev0"  # it compares as a version


def require_supported_torch() -> None:
    if not is_at_least(OLDEST_TORCH):
        raise GradsanError(f"gradsan needs PyTorch {OLDEST_TORCH} or later, and this is {torch.__version__}")


def _find(path: str, since: str = OLDEST_TORCH, root: Any = torch) -> Any:
    """None where this PyTorch is older than the name."""
    try:
        return attrgetter(path)(root)
    except AttributeError:
        if not is_at_least(since):
            return None
        raise GradsanError(f"gradsan cannot watch PyTorch {torch.__version__}: it lacks `{path}`") from None


require_supported_torch()

# Tensors and storages. The members in the loop are used where they are needed, as a call of a helper would cost time.
for _member in ("_version", "_base", "_is_view", "_indices", "_values"):
    _find(f"Tensor.{_member}")
_find("UntypedStorage._cdata")
DATA = _find("_C.TensorBase.data")
tensor_use_count = _find("_C.TensorBase._use_count")
storage_use_count = _find("_C._storage_Use_Count")
has_storage = _find("_C._has_storage")
is_transformed = _find("_C._functorch.is_functorch_wrapped_tensor")
unwrap_transformed = _find("_C._functorch.get_unwrapped")
foreach_norm, flatten_dense = _find("_foreach_norm"), _find("_C._nn.flatten_dense_tensors")
FakeTensor = _find("_subclasses.fake_tensor.FakeTensor")
tree_leaves = _find("utils._pytree.tree_leaves")
tree_map_only = _find("utils._pytree.tree_map_only")

# Autograd.
graph_task_id = _find("_C._current_graph_task_id")  # -1 outside backward
current_node = _find("_C._current_autograd_node")
NODE_TYPES = _find("_C._functions")  # the classes of its own nodes
will_run_node = _find("_C._will_engine_execute_node")
next_sequence_number = _find("_C._autograd._get_sequence_nr")
backward_keeps_graph = _find("_C._autograd._get_current_graph_task_keep_graph")
set_grad_enabled = _find("_C._set_grad_enabled")
push_saved_hooks = _find("_C._autograd._push_saved_tensors_default_hooks")
pop_saved_hooks = _find("_C._autograd._pop_saved_tensors_default_hooks")
top_saved_hooks = _find("_C._autograd._top_saved_tensors_default_hooks", since="2.9") or (lambda _: None)
enable_saved_hooks = _find("_C._autograd._saved_tensors_hooks_enable")
SAVED_TENSORS = _find("_C._FunctionBase.saved_tensors")
set_ctx_attribute = _find("_C._FunctionBase.__setattr__")

# Modules and optimizers.
MODULE_CALL = _find("nn.Module._call_impl.__code__")
WRAPPED_MODULE_CALL = _find("nn.Module._wrapped_call_impl.__code__")
NormBase = _find("nn.modules.batchnorm._NormBase")
OPTIMIZER_STEP = _find("optim.Optimizer.profile_hook_step")(lambda: None).__code__
STEP_HOOKS = (
    _find("_global_optimizer_pre_hooks", root=optimizers),
    _find("_global_optimizer_post_hooks", root=optimizers),
)

# The dispatcher. The key is one that PyTorch keeps for its tests. It ranks above autograd, and costs nothing while off.
KEY_NAME = "TESTING_ONLY_GenericMode"
_key = _find("_C._parse_dispatch_key")
KEY = _key(KEY_NAME)
# The key just below it, for the few operators that all others call. See `adapters/elementary.py`.
ELEMENTARY_KEY_NAME = "TESTING_ONLY_GenericWrapper"
ELEMENTARY_KEY = _key(ELEMENTARY_KEY_NAME)
KEYS_BELOW = _find("_C._dispatch_keyset_full_after")(ELEMENTARY_KEY)
PYTHON_KEY = _find("_C.DispatchKey.Python")
watch_writes = partial(_find("_C._dispatch_tls_set_dispatch_key_included"), KEY)
watching_writes = partial(_find("_C._dispatch_tls_is_dispatch_key_included"), KEY)
watch_elementary = partial(watch_writes.func, ELEMENTARY_KEY)
watching_elementary = partial(watching_writes.func, ELEMENTARY_KEY)
is_inside_an_op = partial(_find("_C._dispatch_tls_is_dispatch_key_excluded"), _find("_C.DispatchKey.ADInplaceOrView"))
dispatch_keys = _find("_C._dispatch_keys")
dispatch_library = _find("_C._dispatch_library")
all_operator_names = _find("_C._dispatch_get_all_op_names")
find_operator = _find("_C._dispatch_find_schema_or_throw")
call_operator = _find("_C._dispatch_call_boxed")
TensorBase = _find("_C.TensorBase")
has_kernel = _find("_C._dispatch_has_kernel_for_dispatch_key")
operator_overload = _find("_C._get_operation_overload")
takes_numbers = _find("_C._should_allow_numbers_as_tensors")
HIGHER_ORDER_FALLTHROUGHS = _find("_ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS")
OPS_FILE = _find("_ops.__file__")
HIGHER_ORDER_OPS = _find("_ops._higher_order_ops")

# Modes, transforms and tracers, and the guards that hide an op from them.
TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode
dispatch_modes = _find("_C._len_torch_dispatch_stack")
proxy_mode = partial(_find("_C._get_dispatch_mode"), _find("_C._TorchDispatchModeKey.PROXY"))
function_mode_is_on = _find("_C._is_torch_function_mode_enabled")
torch_function_is_on = _find("_C._is_torch_function_enabled")
transforms_are_on = _find("_C._are_functorch_transforms_active")
tracing_state, set_tracing_state = _find("_C._get_tracing_state"), _find("_C._set_tracing_state")
compiler_context = _find("_guards.TracingContext.try_get")
compiler_stack = _find("_guards.TracingContext.extract_stack")
gather_traceback = _find("_C._profiler.gather_traceback")
symbolize_tracebacks = _find("_C._profiler.symbolize_tracebacks")
dynamo_frames = _find("_C._dynamo.eval_frame")
no_torch_function = _find("_C.DisableTorchFunction")
no_torch_dispatch = _find("_C._DisableTorchDispatch")
no_dispatch_modes = _find("utils._python_dispatch._disable_current_modes")
no_transforms = _find("_C._DisableFuncTorch")
no_inference_mode = partial(_find("_C._InferenceMode"), False)
_keys = _find("_C.DispatchKeySet")
# Those of a dense tensor that is neither conjugated nor wrapped, on the two commonest devices.
PLAIN_KEYS = [
    reduce(or_, (_keys(_key(key.format(device))) for key in ("{}", "Autograd{}", "Autocast{}", "ADInplaceOrView")))
    for device in ("CPU", "CUDA")
]
no_watching_or_tracing = partial(
    _find("_C._ExcludeDispatchKeyGuard"),
    _keys(KEY) | _keys(ELEMENTARY_KEY) | _keys(_key("Tracer")),
)


def has_compiled_anything() -> bool:
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and bool(getattr(frames, "FRAME_COUNTER", True))


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def node_classes() -> list[type]:
    return [kind for kind in vars(NODE_TYPES).values() if isinstance(kind, type)]


class Target(NamedTuple):
    """An attribute that a watch replaces."""

    path: str  # `module:attribute`
    covers: str  # what is not checked without it
    since: str = OLDEST_TORCH  # the first release that is sure to have it

    def find(self) -> tuple[Any, str] | None:
        """The object that holds the attribute, and the attribute's name."""
        module, _, attribute = self.path.partition(":")
        inner, _, name = attribute.rpartition(".")
        try:
            holder = resolve_name(f"{module}:{inner}")
        except (ImportError, AttributeError):
            return None
        return (holder, name) if hasattr(holder, name) else None


_HOOKS, _HOOKED = "torch._C._autograd:", "saves under the program's own saved-tensor hooks"
PUSH_HOOKS = Target(_HOOKS + "_push_saved_tensors_default_hooks", _HOOKED)
POP_HOOKS = Target(_HOOKS + "_pop_saved_tensors_default_hooks", _HOOKED)
TOP_HOOKS = Target(_HOOKS + "_top_saved_tensors_default_hooks", _HOOKED, since="2.9")
HOOKS_ON_ONE = Target(_HOOKS + "SavedTensor.register_hooks", _HOOKED)
DISABLE_HOOKS = Target(_HOOKS + "_saved_tensors_hooks_disable", "torch.func transforms")
ENABLE_HOOKS = Target(_HOOKS + "_saved_tensors_hooks_enable", "saves after a torch.func transform")

RUN_BACKWARD = Target("torch.autograd:_engine_run_backward", "backward calls")
INCREMENT_VERSION = Target("torch.autograd.graph:increment_version", "writes by compiled code")
FUNCTION_BACKWARD = Target("torch.autograd.function:BackwardCFunction.apply", "custom Functions")
BOXED_FUNCTION_BACKWARD = Target("torch.autograd.function:BackwardCFunction.apply_boxed", "custom Functions", "2.13")
MODULE_HOOKS = Target("torch.utils.hooks:BackwardHook.__init__", "writes in modules' backward hooks")
MODULE_HOOK_VIEWS = Target("torch.utils.hooks:BackwardHook._apply_on_tensors", "the origins of hooks' views")
PROFILED_BLOCK_END = Target("torch.autograd.profiler:record_function.__exit__", "writes after a failed step")

REENTRANT_CHECKPOINT = Target("torch.utils.checkpoint:CheckpointFunction.forward", "reentrant checkpoints")
CHECKPOINT_BEGIN = Target("torch.utils.checkpoint:_checkpoint_hook.__init__", "checkpoints")
CHECKPOINT_END = Target("torch.utils.checkpoint:_checkpoint_hook.__exit__", "checkpoints")
RECOMPUTATION_BEGIN = Target("torch.utils.checkpoint:_recomputation_hook.__init__", "checkpoints")

LOAD_LIBRARY = Target("torch._ops:_Ops.load_library", "writes by operators that are loaded later")
SCRIPT_OBJECT_KEYS = Target("torch._ops:TorchBindOpOverload._fallthrough_keys", "operators on script objects")
_ELEMENTARY = "writes by `copy_`, `fill_` and `zero_` in "
ELEMENTARY_CALLERS = (
    Target("torch._C:ScriptFunction.__call__", _ELEMENTARY + "TorchScript", since="99"),  # it is being removed
    Target("torch._C:ScriptMethod.__call__", _ELEMENTARY + "TorchScript", since="99"),
)
MODULE_LOAD = Target("importlib.machinery:SourceFileLoader.get_code", _ELEMENTARY + "modules that are imported late")
CUDA_GRAPH_CAPTURE = Target("torch.cuda:CUDAGraph.capture_begin", "CUDA graphs")
THREAD_START = Target("threading:Thread._bootstrap_inner", "new threads")
SHOW_WARNING = Target("warnings:_showwarnmsg", "the lines of operators' warnings")
