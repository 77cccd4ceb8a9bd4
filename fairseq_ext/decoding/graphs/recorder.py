"""A tracer that runs a module once and writes down an ONNX node for each operation.

It takes a hundredth of the time of `torch.onnx.export`, but knows only the common operations, and recognises a free
size by its value in the example. So its graphs must be checked against the model on other sizes.
"""

import hashlib
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from typing import IO, Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from fairseq_ext.decoding.onnx_engine.folder import WEIGHTS

OPSET, _CONTRIBUTED = 23, "com.microsoft"
_INLINE, _ALIGNMENT = 1024, 64  # bytes
_RECORDER: ContextVar["_Recorder | None"] = ContextVar("recorder", default=None)
_ELEMENTWISE = {
    "add",
    "sub",
    "mul",
    "div",
    "pow",
    "abs",
    "neg",
    "reciprocal",
    "sqrt",
    "exp",
    "log",
    "cos",
    "sin",
}
_ELEMENTWISE |= {"relu", "sigmoid", "tanh"}  # ONNX has all of these under the same names.
_COMPARISONS = {"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less"}
_REDUCTIONS = {"amax": "ReduceMax", "mean": "ReduceMean", "sum": "ReduceSum"}
_SIZED = {"arange", "expand", "new_zeros", "zeros"}  # These may take a free size, and no recorded tensor.


class Unrecordable(Exception):
    """The module does something that the recorder has no ONNX form for."""


class Weights:
    """The one file of weights that a folder's graphs share. ONNX Runtime maps it, and so needs no second copy."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.offsets = stream, dict[bytes, int]()

    def stored(self, name: str, tensor: Tensor) -> onnx.TensorProto:
        array = tensor.detach().contiguous().numpy()
        if array.nbytes <= _INLINE:
            return numpy_helper.from_array(array, name)
        if (digest := hashlib.sha256(array.data).digest()) not in self.offsets:
            self.offsets[digest] = self.stream.tell()
            self.stream.writelines([array.data, bytes(-array.nbytes % _ALIGNMENT)])
        proto = onnx.TensorProto(name=name, dims=array.shape, data_type=_type(tensor.dtype))
        proto.data_location = onnx.TensorProto.EXTERNAL
        for key, value in ("location", WEIGHTS), ("offset", self.offsets[digest]), ("length", array.nbytes):
            proto.external_data.add(key=key, value=str(value))
        return proto


def _type(dtype: torch.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(str(dtype).removeprefix("torch.")))


def operator(
    kind: str,
    inputs: Sequence[Tensor | None],
    *shapes: Any,
    dtype: torch.dtype = torch.float32,
    **attributes: Any,
) -> Any:
    """Apply an ONNX operator under either tracer. Its outputs have these `shapes`, and hold only zeros."""
    if torch.compiler.is_exporting():
        version = 1 if "::" in kind else None
        dtypes = [dtype] * len(shapes)
        outputs = torch.onnx.ops.symbolic_multi_out(
            kind, inputs, attributes, dtypes=dtypes, shapes=shapes, version=version
        )
    else:
        outputs = [torch.empty(tuple(shape), dtype=dtype).zero_() for shape in shapes]
        if recorder := _RECORDER.get():
            recorder.bind(outputs, recorder.nodes_of(kind, inputs, len(shapes), **attributes))
    return outputs[0] if len(shapes) == 1 else outputs


class _Recorder(TorchDispatchMode):
    """An operation on constants alone is just computed. Of two equal nodes, only the first is kept."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would import its compiler, which takes longer than the recording.

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[onnx.NodeProto] = []
        self.values: dict[int, tuple[str, Tensor]] = {}  # by id; holding the tensor keeps that unique
        self.constants: dict[str, Tensor] = {}
        self.sizes: dict[int, tuple[str, int]] = {}  # the input and the axis that have each free size
        self.known: dict[object, list[str]] = {}

    def bind(self, tensors: Sequence[Tensor], names: Sequence[str]) -> None:
        self.values.update((id(tensor), (name, tensor)) for tensor, name in zip(tensors, names, strict=True))

    def name(self, value: Any) -> str:
        """Return the graph's name for a tensor, a name, or numbers."""
        if value is None or isinstance(value, str):
            return value or ""
        if id(value) in self.values:
            return self.values[id(value)][0]
        tensor = torch.as_tensor(value).detach()
        content = str(tensor.tolist()) if tensor.nbytes <= _INLINE else (tensor.data_ptr(), tensor.stride())
        (name,) = self.known.setdefault((tensor.dtype, tensor.shape, content), [f"c{len(self.known)}"])
        self.constants.setdefault(name, tensor)
        return name

    def nodes_of(self, kind: str, inputs: Sequence[Any], count: int, **attributes: Any) -> list[str]:
        names = tuple(map(self.name, inputs))
        if (key := (kind, names, count, str(attributes))) not in self.known:
            self.known[key] = [f"v{len(self.nodes)}_{index}" for index in range(count)]
            domain, _, kind = kind.rpartition("::")
            self.nodes.append(helper.make_node(kind, names, self.known[key], domain=domain, **attributes))
        return self.known[key]

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        return self.nodes_of(kind, inputs, 1, **attributes)[0]

    def cast(self, value: Any, dtype: torch.dtype) -> str:
        if id(value) not in self.values:
            return self.name(torch.as_tensor(value, dtype=dtype))
        return self.name(value) if value.dtype == dtype else self.node("Cast", value, to=_type(dtype))

    def shape(self, sizes: Sequence[int]) -> Any:
        if self.sizes.keys().isdisjoint(sizes):
            return list(sizes)
        parts = [
            self.node("Shape", place[0], start=place[1], end=place[1] + 1) if place else [size]
            for size in sizes
            for place in [self.sizes.get(size)]
        ]
        return self.node("Concat", *parts, axis=0)

    def reshaped(self, x: Tensor, shape: Sequence[int]) -> str:
        """In ONNX, 0 keeps the size of an axis, and -1 takes what is left."""
        sizes = [0 if x.shape[axis : axis + 1] == (size,) else size for axis, size in enumerate(shape)]
        free = [size for size in sizes if size and any(size % each == 0 for each in self.sizes)]
        left = [-1 if size in free and (len(free) == 1 or size not in self.sizes) else size for size in sizes]
        return self.node("Reshape", x, self.shape(left))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__.strip("_")
        flat = [each for arg in args for each in (arg if isinstance(arg, list | tuple) else [arg])]
        sized = name in _SIZED and any(isinstance(each, int) and each in self.sizes for each in flat)
        if sized or any(id(each) in self.values for each in flat):
            names = self.translated(name, result, args, kwargs or {})
            self.bind(*(([result], [names]) if isinstance(names, str) else (result, names)))
        return result

    def translated(
        self, name: str, out: Any, args: Sequence[Any], options: dict[str, Any]
    ) -> str | list[str]:
        """Add the nodes of one of torch's operations, and return the name of its result or results."""
        node, (x, *rest) = self.node, args
        cast: Callable[[Any], str] = lambda value: self.cast(value, out.dtype)  # noqa: E731
        match name, rest:
            case ("alias" | "clone" | "detach" | "to_copy", _) | ("mul", [int(1) | float(1)]):
                return cast(x)
            case "view" | "unsafe_view" | "expand" | "slice", _ if x.shape == out.shape:
                return cast(x)
            case "add" | "sub", [y] if options.get("alpha", 1) != 1:
                return node(name.title(), cast(x), node("Mul", cast(y), cast(options["alpha"])))
            case _ if name in _ELEMENTWISE and "rounding_mode" not in options:
                return node(name.title(), *map(cast, args))
            case _, [y] if name in _COMPARISONS:
                return node(_COMPARISONS[name], x, self.cast(y, x.dtype))
            case "ne", [y]:
                return node("Not", node("Equal", x, self.cast(y, x.dtype)))
            case _, [list(axes), *keep] if name in _REDUCTIONS:
                return node(_REDUCTIONS[name], cast(x), axes, keepdims=int(any(keep)))
            case "linalg_vector_norm", [2, axes, keep]:
                return node("ReduceL2", x, axes, keepdims=int(keep))
            case "constant_pad_nd", [pads, *value]:  # torch lists the last axis first.
                axes = [-1 - axis for axis in range(len(pads) // 2)]
                return node("Pad", x, [*pads[::2], *pads[1::2]], cast(value[0] if value else 0), axes)
            case "addcmul", [y, z] if not options:
                return node("Add", cast(x), node("Mul", cast(y), cast(z)))
            case "clamp" | "clamp_min", _:
                return node("Clip", *(None if each is None else cast(each) for each in args))
            case "gelu", _:
                return node("Gelu", x, **options)
            case "silu", _:
                return node("Mul", x, node("Sigmoid", x))
            case "rsqrt", _:
                return node("Reciprocal", node("Sqrt", x))
            case "glu", _:
                value, gate = self.nodes_of("Split", [x], 2, axis=rest[0] if rest else -1, num_outputs=2)
                return node("Mul", value, node("Sigmoid", gate))
            case "softmax" | "log_softmax", [axis, _]:
                return node(name.title().replace("_", ""), x, axis=axis)
            case "cumsum", [axis]:
                return node("CumSum", cast(x), axis)
            case "where", [y, z]:
                return node("Where", x, cast(y), cast(z))
            case "masked_fill", [mask, value]:
                return node("Where", mask, cast(value), x)
            case "mm" | "bmm", [y]:
                return node("MatMul", x, y)
            case "addmm" | "baddbmm", [y, z] if not options:
                return node("Add", x, node("MatMul", y, z))
            case ("embedding", [index, *_]) | ("index", [[index]]):
                return node("Gather", x, index)
            case "gather", [axis, index]:
                return node("GatherElements", x, index, axis=axis)
            case "select", [axis, index]:
                return node("Gather", x, index, axis=axis)
            case "slice", [axis, start, end]:
                return node("Slice", x, [start], [end], [axis])
            case "unbind", _:
                axis = rest[0] if rest else 0
                return [node("Gather", x, index, axis=axis) for index in range(len(out))]
            case "split" | "split_with_sizes", [_, *axes]:
                axis = axes[0] if axes else 0
                sizes = [each.size(axis) for each in out]
                joined = self.known.get((self.name(x), axis, *sizes))
                return joined or self.nodes_of("Split", [x, sizes], len(out), axis=axis)
            case "cat", _:
                axis, parts = rest[0] if rest else 0, list(map(cast, x))
                whole = node("Concat", *parts, axis=axis)
                self.known[(whole, axis, *(each.size(axis) for each in x))] = parts  # A split may undo it.
                return whole
            case "stack", _:
                axis = rest[0] if rest else 0
                return node("Concat", *(node("Unsqueeze", each, [axis]) for each in x), axis=axis)
            case "unsqueeze", [axis]:
                return node("Unsqueeze", x, [axis])
            case "view" | "unsafe_view" | "squeeze", _:
                return self.reshaped(x, out.shape)
            case "permute", [order]:
                return node("Transpose", x, perm=[axis % x.dim() for axis in order])
            case "transpose", [first, second]:
                order = list(range(x.dim()))
                order[first], order[second] = order[second], order[first]
                return node("Transpose", x, perm=order)
            case "expand", _:
                before = [1] * (out.dim() - x.dim()) + list(x.shape)
                sizes = [1 if old == new else new for old, new in zip(before, out.shape, strict=True)]
                return node("Expand", x, self.shape(sizes))
            case "zeros" | "new_zeros" | "zeros_like", _:
                return node("Expand", cast(0), self.shape(out.shape))
            case "arange", [] if out.dtype == torch.long:
                return node("Range", 0, node("Squeeze", self.shape([x])), 1)
        raise Unrecordable(name)


def record(
    module: nn.Module,
    inputs: Sequence[Any],
    named: dict[str, tuple[Tensor, Collection[int]]],
    free: Collection[int],
    weights: Weights,
) -> onnx.ModelProto:
    """Record `module(*inputs)`. `named` has each input tensor with its dynamic axes; unused ones are left out.

    `free` are the example's sizes that the module may build shapes from. No fixed size may be a multiple of one.
    """
    recorder = _Recorder()
    for name, (tensor, axes) in named.items():
        recorder.bind([tensor], [name])
        for axis in (axis for axis in axes if tensor.size(axis) in free):
            recorder.sizes.setdefault(tensor.size(axis), (name, axis))
    token = _RECORDER.set(recorder)
    try:
        with recorder:
            results = module(*inputs)
    finally:
        _RECORDER.reset(token)
    outputs = {f"output_{index}": each for index, each in enumerate(results)}
    links = [helper.make_node("Identity", [recorder.name(each)], [name]) for name, each in outputs.items()]
    nodes, used = [], set(outputs)
    for node in reversed(recorder.nodes + links):
        if not used.isdisjoint(node.output):
            if node.op_type == "Attention":  # It computes the optional outputs that have a name.
                node.output[1:] = [name * (name in used) for name in node.output[1:]]
            nodes.append(node)
            used.update(node.input)

    def declared(name: str, tensor: Tensor, axes: Collection[int]) -> onnx.ValueInfoProto:
        shape = [None if axis in axes else size for axis, size in enumerate(tensor.shape)]
        return helper.make_tensor_value_info(name, _type(tensor.dtype), shape)

    graph = helper.make_graph(
        nodes[::-1],
        type(module).__name__,
        [declared(name, *each) for name, each in named.items() if name in used],
        [declared(name, tensor, range(tensor.dim())) for name, tensor in outputs.items()],
        [weights.stored(name, tensor) for name, tensor in recorder.constants.items() if name in used],
    )
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(_CONTRIBUTED, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)
