"""The graphs of the search: the top-k of one step, and the traced graphs joined in a loop of many steps.

`decoding.onnx_engine.search` drives the loop.
"""

import math
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from fairseq_ext.decoding.onnx_engine.folder import SEARCHES
from fairseq_ext.utils.defaults import EOS

_LARGEST = 30_000_000  # bytes of a step's weights; a larger model's time is in its products
_CONSTANTS = f"""
    bool always = {{1}}, int64 eos = {{{EOS}}}, float never = {{-inf}}, float zero = {{0}}, int64[1] one = {{1}},
    int64[1] last = {{-1}}, int64[2] rows = {{0, -1}}, int64[3] by_beam = {{0, 0, -1}}
"""
# This is the torch engine's `best_candidates`. `grouped` [B, W, G, size] and `flat` [B, W G, size] are two views of
# the log-probabilities, in which each hypothesis has G `groups` of `size` words.
_TOP_K = """
    maxima = ReduceMax<keepdims = 0>(grouped, last)
    before = Unsqueeze(sums, last)
    reach = Add(maxima, before)
    every_group = Reshape(reach, rows)
    unused, chosen = TopK<sorted = 0>(every_group, count)

    index = Unsqueeze(chosen, last)
    members = GatherND<batch_dims = 1>(flat, index)
    beams = Div(index, groups)
    chosen_sums = GatherElements<axis = 1>(before, beams)
    after = Add(members, chosen_sums)
    every_word = Reshape(after, rows)
    best_totals, best = TopK(every_word, count)

    which = Div(best, size)
    member = Mod(best, size)
    picked = GatherElements<axis = 1>(chosen, which)
    best_parents = Div(picked, groups)
    group = Mod(picked, groups)
    first = Mul(group, size)
    best_columns = Add(first, member)
"""
_CANDIDATES = f"""
    <ir_version: 10, opset_import: ["" : 23]>
    best (float[B, W, G, M] grouped, float[B, WG, M] flat, float[B, W] sums, int64[1] count)
        => (float[B, K] best_totals, int64[B, K] best_parents, int64[B, K] best_columns) <{_CONSTANTS}>
    {{ groups = Shape<start = 2, end = 3>(grouped) size = Shape<start = 3>(grouped) {_TOP_K} }}
"""
_INPUTS = """
    int64 steps, int64[1] start, int64[N, U] first_tokens, int64[N, U] first_parents, float[N, U] first_sums,
    float[N, 1] first_wanted, int64[T, N, 1] schedule, float[R, C] bans, int64[C] columns, int64[1] width,
    int64[1] size, int64[1] beam, int64[1] count, float[K, 1] counted
"""
# `schedule` names a row of `bans` for each step and sentence. A candidate that ends leaves the beam, and the loop
# stops when a sentence has had its `wanted` endings.
_BOOKS = f"""
    rules = Gather(schedule, step)
    banned = Gather(bans, rules)
    allowed = Add(log_probs, banned)
    groups = Div(width, size)
    grouped_shape = Concat<axis = 0>(by_beam, size)
    flat_shape = Concat<axis = 0>(rows, size)
    grouped = Reshape(allowed, grouped_shape)
    flat = Reshape(allowed, flat_shape)
    {_TOP_K}
    words = Gather(columns, best_columns)

    ends = Equal(words, eos)
    open = Where(ends, never, best_totals)
    next_sums, going = TopK(open, beam)
    next_tokens = GatherElements<axis = 1>(words, going)
    next_parents = GatherElements<axis = 1>(best_parents, going)
    next_position = Add(position, one)

    endings = Cast<to = 1>(ends)
    next_wanted = Gemm<alpha = -1.0>(endings, counted, wanted)
    fewest = ReduceMin<keepdims = 0>(next_wanted)
    goes_on = Greater(fewest, zero)
"""
_FROM_TABLES = {  # a shortlist's part of the projection
    "weight": "weight_rows = Gather(all_weight, columns) weight = Transpose<perm = [1, 0]>(weight_rows)",
    "scales": "scales = Gather(all_scales, columns)",
    "bias": "bias = Gather(all_bias, columns)",
}
_CARRIED = {
    "position": "start",
    **{name: f"first_{name}" for name in ("tokens", "parents", "sums", "wanted")},
}
_RECORDED = {"best_totals": "totals", "best_parents": "origins", "words": "candidates", "going": "kept"}
_FLOATS = ("sums", "wanted", "totals")


def _parsed(nodes: str, inputs: str = "", constants: str = "") -> onnx.GraphProto:
    return onnx.parser.parse_graph(f"part ({inputs}) => () <{constants}> {{{nodes}}}")


def _value(name: str) -> onnx.ValueInfoProto:
    """Declare a value of any shape."""
    kind = TensorProto.FLOAT if name.endswith(_FLOATS) else TensorProto.INT64
    return helper.make_tensor_value_info(name, kind, None)


def _like(value: onnx.ValueInfoProto, name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, value.type.tensor_type.elem_type, None)


def _link(source: str, target: str) -> onnx.NodeProto:
    return helper.make_node("Identity", [source], [target])


def _apart(graph: onnx.GraphProto, prefix: str) -> onnx.GraphProto:
    """Prefix all names in a graph, except those of its inputs."""
    return onnx.compose.add_prefix_graph(graph, prefix, rename_inputs=False)


def _hoisted(body: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Take out of the loop the nodes that give the same in every step. The beam's width is fixed within a call."""
    changing, kept, hoisted = {each.name for each in body.input}, [], []
    for node in body.node:
        if node.op_type == "Shape" and node.input[0] in ("tokens", "parents"):
            node.input[0] = "first_tokens"
        if changing.isdisjoint(node.input) and not any(each.HasField("g") for each in node.attribute):
            hoisted.append(node)
        else:
            kept.append(node)
            changing.update(filter(None, node.output))
    declared = [each for each in body.value_info if each.name in changing]
    body.CopyFrom(helper.make_graph(kept, body.name, body.input, body.output, value_info=declared))
    return hoisted


def _search(*models: onnx.ModelProto) -> onnx.ModelProto:
    decoder, output = _apart(models[0].graph, "decoder_"), _apart(models[1].graph, "output_")
    given = {each.name: each for each in (*decoder.input, *output.input)}
    pasts = [each for name, each in given.items() if name.startswith("past_")]
    features, *presents = decoder.output[: 1 + len(pasts)]
    shared = [each for name, each in given.items() if name.startswith("encoded_") or name == "mask"]
    tables = [each for name, each in given.items() if name in _FROM_TABLES]

    body = helper.make_graph(
        [
            *decoder.node,
            _link(features.name, "features"),
            *output.node,
            _link(output.output[0].name, "log_probs"),
            *_parsed(_BOOKS).node,
        ],
        "step",
        [
            *_parsed("", "int64 step, bool goes").input,
            *(given.get(name) or _value(name) for name in _CARRIED),
            *pasts,
        ],
        [
            *_parsed("", "bool goes_on").input,
            *(_value(f"next_{name}") for name in _CARRIED),
            *presents,
            *map(_value, _RECORDED),
        ],
        value_info=[*decoder.value_info, features],
    )
    outer = _parsed(" ".join(_FROM_TABLES[each.name] for each in tables), _INPUTS, _CONSTANTS)
    before = [*outer.node, *_hoisted(body)]
    # A constant of the outer graph is handed to every step, which takes time. So the loop keeps its own.
    constants = [each for graph in (outer, decoder, output) for each in graph.initializer]
    outside = {"always", *(name for node in before for name in node.input)}
    body.initializer.extend(each for each in constants if each.name not in outside)
    first = [_like(each, f"first_{each.name}") for each in pasts]
    results = [
        *(_value(f"last_{name}") for name in _CARRIED),
        *(_like(each, f"last_{each.name}") for each in pasts),
        *map(_value, _RECORDED.values()),
    ]
    loop = helper.make_node(
        "Loop",
        ["steps", "always", *_CARRIED.values(), *(each.name for each in first)],
        [each.name for each in results],
        body=body,
    )
    inputs = [*outer.input, *first, *shared, *(_like(each, f"all_{each.name}") for each in tables)]
    constants = [each for each in constants if each.name in outside]
    graph = helper.make_graph([*before, loop], "search", inputs, results, constants)
    opsets = {each.domain: each for model in models for each in model.opset_import}
    return helper.make_model(graph, opset_imports=opsets.values(), ir_version=models[0].ir_version)


def _bytes_in(model: onnx.ModelProto) -> int:
    return sum(
        math.prod(each.dims) * helper.tensor_dtype_to_np_dtype(each.data_type).itemsize
        for each in model.graph.initializer
    )


def write_searches(folder: Path) -> None:
    """Write the top-k, and a search graph for each output graph if the model is small enough to gain by it."""
    onnx.save(onnx.parser.parse_model(_CANDIDATES), folder / "candidates.onnx")
    paths = (folder / f"{name}.onnx" for name in ("decoder", *SEARCHES))
    models = {path.stem: onnx.load(path, load_external_data=False) for path in paths if path.exists()}
    if _bytes_in(decoder := models.pop("decoder")) + _bytes_in(models["output"]) <= _LARGEST:
        for name, output in models.items():
            onnx.save(_search(decoder, output), folder / f"{SEARCHES[name]}.onnx")
