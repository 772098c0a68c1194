"""Rules for activations, dropout and arithmetic."""

from __future__ import annotations

from torch import Tensor, fx

from treadle.solver.stacking import kernels
from treadle.solver.stacking.program import Program, Value
from treadle.solver.stacking.rules.registry import on_first, only_first_is_stacked, rule


def _has_tensor_options(program: Program, node: fx.Node) -> bool:
    found: list[fx.Node] = []
    fx.map_arg((node.args[1:], node.kwargs), found.append)
    return any(isinstance(program.example(option), Tensor) for option in found)


@rule(
    layers="""Identity ReLU ReLU6 LeakyReLU ELU SELU CELU SiLU Mish Tanh Sigmoid Softplus
    Softsign Softshrink Hardtanh Hardswish Hardsigmoid Hardshrink LogSigmoid Tanhshrink Threshold
    AlphaDropout""",
    operations="""relu relu_ relu6 leaky_relu elu selu celu silu mish tanh sigmoid softplus
    softsign hardtanh hardswish hardsigmoid log_sigmoid dropout alpha_dropout sin cos tan sinh cosh
    atan asinh erf exp expm1 log log1p sqrt rsqrt square abs neg sign reciprocal clamp clip
    clamp_min clamp_max nan_to_num float double long detach clone contiguous rand_like randn_like
    zeros_like ones_like""",
)
def _elementwise(program: Program, node: fx.Node) -> Value | None:
    if not only_first_is_stacked(program, node) or _has_tensor_options(program, node):
        return None
    value = program.value(node.args[0])
    first = value.node if value.stacked else program.stacked(node.args[0])
    return Value(on_first(program, node, first), columns_of=value.columns_of)


@rule(layers="GELU", operations="gelu")
def _gelu(program: Program, node: fx.Node) -> Value | None:
    value = program.value(node.args[0])
    options = vars(program.layer(node)) if node.op == "call_module" else node.kwargs
    if value.columns_of is None or options.get("approximate", "none") != "none":
        return _elementwise(program, node)
    return Value(program.call(kernels.gelu, value.node), columns_of=value.columns_of)


@rule(layers="Dropout")
def _dropout(program: Program, node: fx.Node) -> Value | None:
    layer, value = program.layer(node), program.value(node.args[0])
    if layer.inplace or layer.p == 1:
        return _elementwise(program, node)
    if not layer.training or not layer.p:
        return value
    x = value.node if value.stacked else program.stacked(node.args[0])
    return Value(program.call(kernels.dropout, x, layer.p), columns_of=value.columns_of)


@rule(operations="add sub mul div truediv pow maximum minimum where gt ge lt le addcmul")
def _broadcasting(program: Program, node: fx.Node) -> Value | None:
    examples = [program.example(operand) for operand in node.args]
    if len(examples) < 2 or not all(isinstance(x, Tensor | int | float) for x in examples):
        return None
    if not program.all_shared(node.kwargs):
        return None
    values = [program.value(operand) for operand in node.args]
    tensors = [value for value, x in zip(values, examples, strict=True) if isinstance(x, Tensor)]
    source = tensors[0].columns_of
    options = program.given(node.kwargs)
    if source is not None and all(value.columns_of is source for value in tensors):
        result = program.repeat(node, [value.node for value in values], options)
        return Value(result, columns_of=source)
    function = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
    flags = tuple(bool(value.stacked) for value in values)
    operands = program.given(node.args)
    return Value(
        program.call(kernels.broadcast, program.constant(function), flags, *operands, **options)
    )
