"""Conversion of a JAX function of one example to an ONNX graph with a batch axis.

The function is traced to a jaxpr, whose equations are converted in order. Equations whose inputs
are all constants are folded. Every other value becomes an ONNX tensor with a leading batch axis.
"""

import dataclasses
import itertools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import onnx
import onnx.reference
from jax.extend.core import Literal, jaxprs_in_params
from onnx import helper, numpy_helper

from mosopi_jax.errors import InputError
from mosopi_jax.numerics.tracing import eliminate_dead_code

_OPSET, _IR_VERSION = 18, 8
_MAX_MISMATCH_FRACTION = 0.05  # not 0, because rounding can flip the argmax of a near tie
_BITWISE_PRIMITIVES = ("and", "not", "or")
_ELEMENTWISE_OPERATORS = {
    **{name: name.title() for name in "abs add and cos div erf exp log max min mul".split()},
    **{name: name.title() for name in "neg not or pow sign sin sqrt sub tanh".split()},
    **{f"bitwise_{name}": f"Bitwise{name.title()}" for name in _BITWISE_PRIMITIVES},
    "logistic": "Sigmoid",
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
}
_REDUCTION_OPERATORS = {
    "reduce_sum": "ReduceSum",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
}
_SHAPE_PRIMITIVES = "broadcast_in_dim concatenate pad reshape rev slice split squeeze stack".split()
_CALL_PRIMITIVES = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")
# Primitives that are converted by tracing an equivalent expression of supported ones.
_DECOMPOSITIONS: dict[str, Callable] = {
    "copy": lambda x: x,
    "optimization_barrier": lambda x: x,
    "stop_gradient": lambda x: x,
    "erfc": lambda x: 1 - jax.lax.erf(x),
    "expm1": lambda x, **_: jax.lax.exp(x) - 1,
    "log1p": lambda x, **_: jax.lax.log(1 + x),
    "rsqrt": lambda x, **_: 1 / jax.lax.sqrt(x),
    "square": lambda x: x * x,
    "integer_pow": lambda x, y: x ** float(y),
    "clamp": lambda low, x, high: jax.lax.min(jax.lax.max(x, low), high),
    "is_finite": lambda x: abs(x) < math.inf,
    "select_boolean": lambda mask, if_false, if_true: mask & if_true | ~mask & if_false,
    "ne": lambda a, b: ~(a == b),
}


@dataclasses.dataclass(frozen=True)
class _BatchedTensor:
    """A tensor of the ONNX graph. `shape` excludes its leading batch axis."""

    name: str
    shape: tuple[int, ...]


Value = _BatchedTensor | np.ndarray
"""The value of a jaxpr variable: a tensor that depends on the inputs, or a constant."""


def _to_onnx_dtype(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class _GraphBuilder:
    """Accumulates ONNX nodes and initialisers while it interprets a jaxpr."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def to_tensor_name(self, value: Value | str | list[int]) -> str:
        """Return the name of `value` in the graph, adding an initialiser if it is a constant."""
        if isinstance(value, str | _BatchedTensor):
            return value if isinstance(value, str) else value.name
        array = np.array(value, np.int64) if isinstance(value, list) else value
        self.constants.append(numpy_helper.from_array(array, f"constant:{len(self.constants)}"))
        return self.constants[-1].name

    def emit_node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Append a node, and return the name of its output."""
        input_names = list(map(self.to_tensor_name, inputs))
        output_name = f"value:{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, input_names, [output_name], **attributes))
        return output_name

    def emit_reshape(self, value: _BatchedTensor | str, shape: Sequence[int]) -> str:
        return self.emit_node("Reshape", value, [-1, *shape])

    def emit_jaxpr(
        self, jaxpr: Any, arguments: Sequence[Value], constants: Sequence = ()
    ) -> list[Value]:
        values = dict(zip(jaxpr.constvars, map(np.asarray, constants), strict=True))
        values |= zip(jaxpr.invars, arguments, strict=True)

        def read_variable(var: Any) -> Value:
            dtype = var.aval.dtype
            return np.asarray(var.val, dtype) if isinstance(var, Literal) else values[var]

        for equation in jaxpr.eqns:
            outputs = self.emit_equation(equation, list(map(read_variable, equation.invars)))
            values |= zip(equation.outvars, outputs, strict=True)
        return list(map(read_variable, jaxpr.outvars))

    def emit_equation(self, equation: Any, inputs: list[Any]) -> list[Value]:
        primitive, params = equation.primitive.name, equation.params
        if primitive in _CALL_PRIMITIVES:
            constants = getattr(params.get("jaxpr") or params["call_jaxpr"], "consts", ())
            return self.emit_jaxpr(next(jaxprs_in_params(params)), inputs, constants)
        if not any(isinstance(value, _BatchedTensor) for value in inputs):
            return _evaluate_equation(equation, inputs)
        dtypes = {var.aval.dtype.name for var in (*equation.invars, *equation.outvars)}
        if "bfloat16" in dtypes:
            raise InputError(
                "the policy computes in bfloat16, which ONNX Runtime does not support on a CPU"
            )
        if primitive == "select_n" and dtypes == {"bool"}:
            primitive = "select_boolean"  # ONNX Runtime's Where does not accept booleans
        if primitive in _BITWISE_PRIMITIVES and dtypes != {"bool"}:
            primitive = f"bitwise_{primitive}"
        if primitive in _DECOMPOSITIONS:
            trace = jax.make_jaxpr(lambda *args: _DECOMPOSITIONS[primitive](*args, **params))
            return self.emit_jaxpr(trace(*(var.aval for var in equation.invars)).jaxpr, inputs)
        if primitive in _SHAPE_PRIMITIVES:
            return self.emit_gather(equation, inputs)
        if primitive == "gather" and not isinstance(inputs[1], _BatchedTensor):
            return self.emit_gather(equation, inputs[:1], index_inputs=inputs[1:])
        shape = equation.outvars[0].aval.shape
        if primitive == "transpose":
            return [self.emit_transpose(inputs[0], params["permutation"])]
        if primitive == "conv_general_dilated":
            return [self.emit_convolution(inputs[0], inputs[1], params, shape)]
        if primitive in ("reduce_window_max", "reduce_window_sum"):
            return [self.emit_pooling(inputs[0], primitive == "reduce_window_max", params, shape)]
        return [_BatchedTensor(self.emit_operator(primitive, params, inputs, len(shape)), shape)]

    def emit_transpose(self, value: _BatchedTensor, axes: Sequence[int]) -> _BatchedTensor:
        name = self.emit_node("Transpose", value, perm=[0, *(axis + 1 for axis in axes)])
        return _BatchedTensor(name, tuple(value.shape[axis] for axis in axes))

    def emit_in_axis_order(
        self, name: str, shape: Sequence[int], axes: Sequence[int]
    ) -> _BatchedTensor:
        """Return the tensor of `shape` whose elements `name` has in the axis order `axes`."""
        permuted_shape = tuple(shape[axis] for axis in axes)
        permuted = _BatchedTensor(self.emit_reshape(name, permuted_shape), permuted_shape)
        return self.emit_transpose(permuted, np.argsort(axes).tolist())

    def emit_convolution(
        self, image: Any, kernel: Value, params: dict, output_shape: Sequence[int]
    ) -> _BatchedTensor:
        """Emit a Conv, whose batch axis merges the graph's and the primitive's own."""
        is_transposed = max(params["lhs_dilation"]) > 1 or params["batch_group_count"] > 1
        if isinstance(kernel, _BatchedTensor) or is_transposed:
            raise InputError(
                "the policy has a convolution that is transposed, or whose kernel depends on the"
                " observation, which ONNX export does not support"
            )
        image_axes, kernel_axes, output_axes = params["dimension_numbers"]
        image = self.emit_transpose(image, image_axes)
        name = self.emit_node(
            "Conv",
            self.emit_reshape(image, image.shape[1:]),
            kernel.transpose(kernel_axes),
            strides=params["window_strides"],
            pads=np.ravel(params["padding"], "F").tolist(),
            dilations=params["rhs_dilation"],
            group=params["feature_group_count"],
        )
        return self.emit_in_axis_order(name, output_shape, output_axes)

    def emit_pooling(
        self, image: Any, is_maximum: bool, params: dict, output_shape: Sequence[int]
    ) -> _BatchedTensor:
        """Emit a window's maximum or sum. The axes that are not pooled become the channels."""
        if max(*params["base_dilation"], *params["window_dilation"]) > 1:
            raise InputError("the policy has a dilated pooling, which ONNX export does not support")
        window, strides, padding = (
            np.array(params[name]) for name in ("window_dimensions", "window_strides", "padding")
        )
        is_pooled = (window > 1) | (strides > 1) | padding.any(1)
        if not is_pooled.any():
            return image
        axes, pooled_shape = (
            is_pooled.argsort(stable=True).tolist(),
            np.compress(is_pooled, image.shape),
        )
        shape = [math.prod(image.shape) // int(pooled_shape.prod()), *pooled_shape.tolist()]
        name = self.emit_reshape(self.emit_transpose(image, axes), shape)
        attributes = {
            "kernel_shape": window[is_pooled].tolist(),
            "strides": strides[is_pooled].tolist(),
            "pads": padding[is_pooled].ravel("F").tolist(),
        }
        if is_maximum:
            name = self.emit_node("MaxPool", name, **attributes)
        else:
            name = self.emit_node("AveragePool", name, count_include_pad=1, **attributes)
            name = self.emit_node(
                "Mul", name, self.emit_node("CastLike", np.array(window.prod()), name)
            )
        return self.emit_in_axis_order(name, output_shape, axes)

    def emit_operator(
        self, primitive: str, params: dict, inputs: list[Any], output_rank: int
    ) -> str:
        """Emit a primitive that has a direct ONNX equivalent."""
        axes = [axis + 1 for axis in params.get("axes", ())]
        if primitive in _REDUCTION_OPERATORS:
            operator = _REDUCTION_OPERATORS[primitive]
            return self.emit_node(operator, *inputs, axes, keepdims=0, noop_with_empty_axes=1)
        if primitive == "argmax":
            index = self.emit_node("ArgMax", *inputs, axis=axes[0], keepdims=0)
            return self.emit_node("Cast", index, to=_to_onnx_dtype(params["index_dtype"]))
        if primitive == "convert_element_type":
            return self.emit_node("Cast", *inputs, to=_to_onnx_dtype(params["new_dtype"]))
        if primitive == "dot_general":
            return self.emit_dot_general(inputs[0], inputs[1], *params["dimension_numbers"])
        # Expand per-example scalars to the output's rank, so that the batch axes broadcast.
        operands = [
            self.emit_reshape(value, (1,) * output_rank)
            if isinstance(value, _BatchedTensor) and len(value.shape) < output_rank
            else value
            for value in inputs
        ]
        if primitive == "select_n" and len(inputs) == 3:
            return self.emit_node("Where", operands[0], operands[2], operands[1])
        if primitive in _ELEMENTWISE_OPERATORS:
            return self.emit_node(_ELEMENTWISE_OPERATORS[primitive], *operands)
        raise InputError(
            f"the policy uses the JAX primitive `{primitive}`, which ONNX export does not support"
        )

    def emit_dot_general(
        self, lhs: Value, rhs: Value, contracting_dims: tuple, batch_dims: tuple
    ) -> str:
        """Emit a MatMul for a product with a constant matrix, and an Einsum otherwise."""
        is_matmul = contracting_dims == ((len(lhs.shape) - 1,), (0,)) and len(rhs.shape) == 2
        if is_matmul and not isinstance(rhs, _BatchedTensor) and not batch_dims[0]:
            return self.emit_node("MatMul", lhs, rhs)
        letters = iter(string.ascii_lowercase)
        lhs_labels, rhs_labels = ([next(letters) for _ in value.shape] for value in (lhs, rhs))
        for lhs_dims, rhs_dims in (contracting_dims, batch_dims):
            for lhs_dim, rhs_dim in zip(lhs_dims, rhs_dims, strict=True):
                rhs_labels[rhs_dim] = lhs_labels[lhs_dim]
        output_labels = [lhs_labels[dim] for dim in batch_dims[0]] + [
            label
            for label in lhs_labels + rhs_labels
            if (label in lhs_labels) != (label in rhs_labels)
        ]
        # "z" labels the ONNX batch axis.
        input_subscripts = ",".join(
            ("z" if isinstance(value, _BatchedTensor) else "") + "".join(labels)
            for value, labels in ((lhs, lhs_labels), (rhs, rhs_labels))
        )
        subscripts = f"{input_subscripts}->z{''.join(output_labels)}"
        return self.emit_node("Einsum", lhs, rhs, equation=subscripts)

    def emit_gather(
        self, equation: Any, operands: list[Value], index_inputs: Sequence[Value] = ()
    ) -> list[Value]:
        """Emit a primitive that only rearranges elements, as one Gather per output.

        Evaluating the primitive on the flat indices of `operands` gives the indices to gather.
        """
        sizes = [math.prod(operand.shape) for operand in operands]
        element_count = sum(sizes)
        flat_indices = [
            np.arange(end - size, end, dtype=np.int32).reshape(operand.shape)
            for operand, size, end in zip(operands, sizes, itertools.accumulate(sizes), strict=True)
        ]
        batched_operand = next(value for value in operands if isinstance(value, _BatchedTensor))

        def flatten_operand(operand: Value, size: int) -> str:
            if isinstance(operand, _BatchedTensor):
                return self.emit_reshape(operand, [size])
            batch_size = self.emit_node("Shape", batched_operand, end=1)
            shape = self.emit_node("Concat", batch_size, [size], axis=0)
            return self.emit_node("Expand", operand.ravel(), shape)

        all_elements = self.emit_node("Concat", *map(flatten_operand, operands, sizes), axis=1)

        def gather_output(indices: np.ndarray) -> _BatchedTensor:
            if indices.size and not 0 <= indices.min() <= indices.max() < element_count:
                raise InputError("the policy gathers at an index that is out of range")
            elements = all_elements
            if not np.array_equal(indices.ravel(), np.arange(element_count)):
                elements = self.emit_node("Gather", all_elements, indices.ravel(), axis=1)
            return _BatchedTensor(self.emit_reshape(elements, indices.shape), indices.shape)

        output_indices = _evaluate_equation(equation, [*flat_indices, *index_inputs])
        return list(map(gather_output, output_indices))


def _evaluate_equation(equation: Any, inputs: list[Any]) -> list[Any]:
    outputs = equation.primitive.bind(*inputs, **equation.params)
    return list(map(np.asarray, outputs if equation.primitive.multiple_results else [outputs]))


def _make_value_info(name: str, shape_dtype: Any) -> onnx.ValueInfoProto:
    dtype = _to_onnx_dtype(shape_dtype.dtype)
    return helper.make_tensor_value_info(name, dtype, ["batch", *shape_dtype.shape])


def convert_to_onnx(
    function: Callable, input_specs: dict[str, jax.ShapeDtypeStruct], *output_names: str
) -> onnx.ModelProto:
    """Convert a function of one example to an ONNX model of a batch.

    Args:
        function: A traceable function from a dictionary of arrays to an array or a tuple of them.
        input_specs: Shape and dtype of each input, without a batch axis. The model omits the
            inputs that `function` does not use.
        *output_names: Names of the model's outputs. Each gets a trailing underscore if an input
            has the same name.
    """
    closed_jaxpr = jax.make_jaxpr(function)(input_specs)
    jaxpr = closed_jaxpr.jaxpr
    # Turn constants into arguments, so that dead code elimination also removes unused weights.
    jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    jaxpr, is_used = eliminate_dead_code(jaxpr)
    all_arguments = [
        *map(np.asarray, closed_jaxpr.consts),
        *(_BatchedTensor(name, input_specs[name].shape) for name in sorted(input_specs)),
    ]
    arguments: list[Any] = list(itertools.compress(all_arguments, is_used))
    builder = _GraphBuilder()
    outputs = builder.emit_jaxpr(jaxpr, arguments)
    input_names = [value.name for value in arguments if isinstance(value, _BatchedTensor)]
    output_names = tuple(name + "_" * (name in input_names) for name in output_names)
    for output, name in zip(outputs, output_names, strict=True):
        builder.nodes.append(helper.make_node("Identity", [builder.to_tensor_name(output)], [name]))
    graph = helper.make_graph(
        builder.nodes,
        "policy",
        inputs=[_make_value_info(name, input_specs[name]) for name in input_names],
        outputs=list(map(_make_value_info, output_names, closed_jaxpr.out_avals)),
        initializer=builder.constants,
    )
    return helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="mosopi-jax",
    )


def _find_mismatches(actual: Any, expected: np.ndarray) -> np.ndarray:
    tolerance = 1e-3 * abs(expected).max() if expected.dtype.kind == "f" else 0
    return (~(abs(actual - expected) <= tolerance)).reshape(len(expected), -1).any(axis=1)


def verify_onnx_model(
    model: onnx.ModelProto, function: Callable, inputs: dict[str, np.ndarray]
) -> None:
    """Raise `InputError` unless `model` is valid and matches `function` on the batch `inputs`."""
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise InputError(f"the policy converts to an invalid ONNX model: {error}") from None
    used_inputs = {value_info.name: inputs[value_info.name] for value_info in model.graph.input}
    with np.errstate(all="ignore"):  # `Where` evaluates both branches
        outputs = onnx.reference.ReferenceEvaluator(model).run(None, used_inputs)  # type: ignore
    with jax.default_matmul_precision("highest"):
        expected_outputs = jax.tree.leaves(jax.device_get(jax.jit(jax.vmap(function))(inputs)))
    is_mismatch = np.any(list(map(_find_mismatches, outputs, expected_outputs)), axis=0)
    if is_mismatch.mean() > _MAX_MISMATCH_FRACTION:
        raise InputError(
            f"the ONNX model differs from the policy on {is_mismatch.sum()} of {len(is_mismatch)}"
            " sampled observations, so it was not written"
        )
