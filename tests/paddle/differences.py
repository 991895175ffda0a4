"""Every deliberate difference from Paddle 3.3.1.

test_differences.py runs each example on both libraries, and checks that docs/porting.md shows these
tables. ``python -m tests.paddle.differences`` prints them.
"""

import re
import textwrap
from typing import NamedTuple

ERROR = "error"
# Examples marked with this are never given to Paddle.
FATAL = "kills the process"

# The highest derivative that Paddle gives, tried up to the fourth.
ORDERS = {
    4: ["tanh", "silu"],
    3: ["sigmoid"],
    2: ["softplus", "elu", "celu", "relu", "leaky_relu"],
    1: [
        *("log_sigmoid", "swish", "gelu", "mish", "selu", "softsign", "tanhshrink", "stanh"),
        *("relu6", "hardswish", "hardsigmoid", "hardtanh", "softshrink", "hardshrink"),
        *("thresholded_relu", "mod", "sequence_pool", "sequence_softmax", "sequence_expand"),
        *("softmax", "log_softmax", "logsumexp", "logaddexp", "cross_entropy"),
        *("binary_cross_entropy_with_logits", "layer_norm", "norm", "sequence_conv"),
    ],
    0: ["floor_divide", "elementwise_mod"],
}
ORDER_OF = {name: order for order, names in ORDERS.items() for name in names}


class Difference(NamedTuple):
    rule: str
    example: str
    paddle: str
    jaxops: str
    each_f: tuple[str, ...] = ()
    """The operators that ``f`` stands for in the example."""


_GATED = ("silu", "swish", "gelu", "mish", "hardswish")

# fmt: off
DIFFERENCES = [Difference(*entry) for entry in [
    ("Derivatives exist to any order.", "D(sigmoid, 5)(f64(0.5))", ERROR, "0.1356"),
    ("Nested derivatives of `silu` are right.", "D(silu, 3)(f64(0.7))", "-0.09244", "-0.275"),
    ("At its kink, `leaky_relu` has the slope 1 at every order.",
     "D(lambda x: exp(leaky_relu(x)), 2)(f64(0))", "0.01", "1"),
    ("Derivatives are accurate in the tails.", "D(tanh)(f64(20))", "0", "1.699e-17"),
    ("`norm` does not overflow.", "norm(f32([3e30, 4e30]))", "inf", "5e+30"),
    ("`norm` does not underflow.", "norm(f32([3e-30, 4e-30]))", "0", "5e-30"),
    ("Tied extremes share the gradient of `norm`.",
     "D(lambda x: norm(x * ones(2), p=inf))(f64(1))", "2", "1"),
    ("Values are accurate near zero.", "tanhshrink(f64(1e-9))", "0", "3.333e-28"),
    ("Gradients of complex functions follow JAX, which does not conjugate.",
     "D(tanh)(c128(1j + 1))", "-0.101+0.5891j", "-0.101-0.5891j"),
    ("Parameters are not rounded to float32.",
     "stanh(f64(inf), 1.0, 0.1) == f64(0.1)", "False", "True"),
    ("NaN propagates.", "f(f64(nan))", "0", "nan", ("relu",)),
    ("Infinities give the limit.", "f(f64(-inf))", "nan", "-0", _GATED),
    ("Infinities give the limit.", "f(f64(-inf))", "nan", "0", ("thresholded_relu",)),
    ("Infinities give the limit.", "f(f64(-inf))", "nan", "-inf", ("log_sigmoid", "softshrink")),
    ("Infinities give the limit.", "f(f64(inf))", "nan", "inf", ("softshrink",)),
    ("Infinities give the limit.", "f(f64(-inf))", "nan", "-1", ("softsign",)),
    ("Infinities give the limit.", "f(f64(inf))", "nan", "1", ("softsign",)),
    ("So do derivatives there.", "D(f)(f64(inf))", "nan", "1", ("swish", "gelu", "mish", "celu")),
    ("A zero factor gives a constant, even at infinity.",
     "f(f64(inf), 0.0, 0.0)", "nan", "0", ("stanh", "hardsigmoid")),
    ("A zero factor gives a constant, even at infinity.",
     "leaky_relu(f64(-inf), 0.0)", "-inf", "0"),
    ("A flat piece stops an infinite gradient.",
     "D(lambda x: relu(x) ** 0.5)(f64(-1))", "nan", "0"),
    ("`softplus` does not overflow below its threshold.",
     "softplus(f32(100), threshold=200.0)", "inf", "100"),
    ("Activations refuse meaningless parameters.", "hardtanh(f64(0), 2.0, 1.0)", "1", ERROR),
    ("Activations refuse meaningless parameters.", "softplus(f64(1), beta=0.0)", "inf", ERROR),
    ("Activations refuse meaningless parameters.", "elu(f64(-1), alpha=nan)", "nan", ERROR),
    ("Every activation takes integers.", "silu(i32(1))", ERROR, "0.7311"),
    ("Of the activations, only `tanh` takes complex input.",
     "sigmoid(c128(1j))", "0.5+0.2732j", ERROR),
    ("Half precision and Python numbers work on the CPU.", "tanh(0.5)", ERROR, "0.4621"),
    ("The keyword aliases `input` and `other` do not exist.", "tanh(input=f64(0))", "0", ERROR),
    ("Dtypes promote as in JAX.", "mod(i32([7]), f32([2.5]))", ERROR, "2"),
    ("A float divisor is not cut to an integer.", "mod(i32(7), 2.5)", "1", "2"),
    ("A zero remainder has the divisor's sign.", "mod(f32(-4), f32(2))", "-0", "0"),
    ("The gradient of `mod` uses the quotient of the forward pass.",
     "D(lambda y: mod(f64(1), y))(f64(0.1))", "-10", "-9"),
    ("An integer array may hold a zero divisor.", "mod(i32(7), i32(0))", ERROR, "0"),
    ("The hidden quotient may overflow.", "mod(i32(-2**31), i32(-1))", FATAL, "0"),
    ("`mod` refuses complex input.", "mod(c128(5), c128(3))", "-1+0j", ERROR),
    ("The legacy axis rule refuses any overhang.",
     "elementwise_mod(ones(2, 3, 4), ones(4, 1), 2)", FATAL, ERROR),
    ("`floor_divide` has a zero gradient.",
     "D(lambda x: floor_divide(x, f64(2)))(f64(5))", ERROR, "0"),
    ("A zero-size array is initialized.", "is_initialized(ones(0))", "False", "True"),
    ("`is_empty` takes every dtype.", "is_empty(f32(1) > 0)", ERROR, "False"),
    ("Predicates take NumPy arrays.", "is_floating_point(np.ones(1))", ERROR, "True"),
    ("Predicates take Python numbers.", "is_floating_point(1.0)", ERROR, "True"),
    ("float8 is floating point.",
     "is_floating_point(f32(1).astype('float8_e4m3fn'))", "False", "True"),
    ("`@no_grad()` stops the gradient of the whole output.",
     "D(lambda x: no_grad()(lambda y: y)(x) * x)(f64(3))", "6", "3"),
    ("`@no_grad()` restores the mode after recursion.",
     "(g := no_grad()(lambda n: n and g(n - 1)))(2) or is_grad_enabled()", "False", "True"),
    ("A decorated generator has the mode only while it runs.",
     "[is_grad_enabled() for _ in no_grad()(lambda: (yield))()]", "False", "True"),
    ("A decorated coroutine runs in the mode.",
     "asyncio.run(no_grad()(async_is_grad_enabled)())", "True", "False"),
    ("Decorating does not change the mode.",
     "set_grad_enabled(False)(abs) and is_grad_enabled()", "False", "True"),
    ("Samplers refuse a negative `std`.", "gaussian_random([1], std=-1.0).shape", "1", ERROR),
    ("Samplers refuse NaN.", "gaussian_random([1], mean=nan)", "nan", ERROR),
    ("Samplers refuse bounds out of order.",
     "truncated_gaussian_random([1], a=2.0, b=1.0)", "2", ERROR),
    ("Samplers refuse bounds out of order.", "uniform_random([1], 2.0, 1.0).shape", "1", ERROR),
    ("A shape holds integers.", "gaussian_random(f32([2])).shape", "2", ERROR),
    ("A shape is never negative.", "gaussian_random([-2, -3]) is not None", "True", ERROR),
    ("The mean is not rounded to float32.",
     "gaussian_random([], 0.1, 0.0, dtype='float64') == f64(0.1)", "False", "True"),
    ("The truncated normal does not collapse in the tails.",
     "truncated_gaussian_random([9999], a=10.0, b=11.0).mean()", "11", "10.1"),
    ("With `std=0`, the mean is clipped to the bounds.",
     "truncated_gaussian_random([1], mean=5.0, std=0.0)", "nan", "2"),
    ("A uniform draw never equals its upper bound.",
     "uniform_random([9999], dtype='bfloat16').astype('float32').max()", "1", "0.9961"),
    ("Uniform bounds are finite.", "uniform_random([1], 0.0, inf)", "inf", ERROR),
    ("`bernoulli` has no `p`: fill `x` with it.", "bernoulli(f32([0]), p=1.0)", "1", ERROR),
    ("`bernoulli` takes integers.", "bernoulli(i32([1]))", ERROR, "1"),
    ("A dropped infinity is 0 with `axis` too.", "dropout(f64([[inf]]), 1.0, axis=0)", "nan", "0"),
    ("`training` is a bool.", "dropout(ones(1, 1), 0.0, training=1)", "1", ERROR),
    ("`dropout` takes negative axes.", "dropout(ones(2, 1), 0.5, axis=-1).shape", ERROR, "2, 1"),
    ("`dropout` scales 1-D input for inference.",
     "dropout(ones(1), 0.25, training=False, mode='downscale_in_infer')", ERROR, "0.75"),
    ("`sequence_softmax` does not overflow.",
     "sequence_softmax(with_lod(f32([1000, 1001]), [[0, 2]]))", "nan, nan", "0.2689, 0.7311"),
    ("Max pooling propagates NaN.",
     "sequence_pool(with_lod(f32([[1], [nan]]), [[0, 2]]), 'max')", "1", "nan"),
    ("Pooling takes integers.",
     "sequence_pool(with_lod(i32([[1], [2]]), [[0, 2]]), 'average')", ERROR, "1.5"),
    ("The default `maxlen` cuts no fractional length.", "sequence_mask(f32([1.5]))", "1", "1, 1"),
    ("`maxlen` may be 0.", "sequence_mask(i32([2]), 0).shape", ERROR, "1, 0"),
    ("`sequence_expand` takes 1-D input.",
     "sequence_expand(f32([1, 2]), with_lod(ones(3, 1), [[0, 1, 3]]))", ERROR, "1, 2, 2"),
    ("`ref_level` may count back past -1.",
     "sequence_expand(ones(1, 1), with_lod(ones(1, 1), [[0, 1], [0, 1]]), -2)", ERROR, "1"),
    ("Pooling takes any number of levels.",
     "sequence_pool(with_lod(ones(2, 1), [[0, 1], [0, 1], [0, 2]]), 'sum')", ERROR, "2"),
    ("Small losses keep their digits.",
     "cross_entropy(f32([[20, 0]]), i32([0]))", "0", "2.061e-09"),
    ("Logits are not clipped 64 below the largest.", "softmax(f64([0, -inf]))",
     "1, 1.604e-28", "1, 0"),
    ("Logits are not clipped 64 below the largest.", "log_softmax(f64([0, -100]))[1]",
     "-64", "-100"),
    ("A row may be all masked.", "softmax(f64([-inf, -inf]))", "nan, nan", "0, 0"),
    ("A row may be all masked.", "logsumexp(f64([-inf, -inf]))", "nan", "-inf"),
    ("Infinite terms give the limit.", "logsumexp(f64([inf, 0]))", "nan", "inf"),
    ("Infinite terms give the limit.", "logaddexp(f64(-inf), f64(-inf))", "nan", "-inf"),
    ("Infinite terms give the limit.",
     "binary_cross_entropy_with_logits(f64([inf]), f64([1]))", "nan", "0"),
    ("A probability of 0 has an infinite loss.",
     "cross_entropy(f64([[0, 1]]), i32([0]), use_softmax=False)", "1e+20", "inf"),
    ("The gradient is right for soft labels that do not sum to 1.",
     "D(lambda x: cross_entropy(f64([0, 1]) * x, f64([1, 1]), soft_label=True))(f64(0))",
     "-0.5", "0"),
    ("A mean leaves ignored labels out.", "cross_entropy(ones(2, 2), i32([1, -100]))",
     "0.3466", "0.6931"),
    ("A mean leaves ignored labels out.",
     "binary_cross_entropy_with_logits(f64([0, 0]), f64([1, -100]))", "0.3466", "0.6931"),
    ("`ignore_index` works with label smoothing.",
     "cross_entropy(ones(2, 2), i32([1, -100]), reduction='sum', label_smoothing=0.1)",
     ERROR, "0.6931"),
    ("`ignore_index` works with label smoothing.",
     "cross_entropy(ones(2, 3), i32([1, 0]), ignore_index=0, label_smoothing=0.1)",
     "0.3662", "1.099"),
    ("`layer_norm` needs no batch axis.", "layer_norm(f64([0, 2]), 2)", ERROR, "-1, 1"),
    ("`layer_norm` does not overflow.", "layer_norm(f32([[0, 2e30]]), 2)", "-0, 0", "-1, 1"),
    ("The gradient of `layer_norm` includes a weight that is not itself differentiated.",
     "D(lambda x: layer_norm(x * f64([[0, 1]]), 2, f64([1, 3]))[0, 1])(f64(0))",
     "158.1", "474.3"),
]]
# fmt: on


def _names(names):
    return ", ".join(f"`{name}`" for name in names)


def markdown_tables():
    """Results that differ, with an example of each; what only one library accepts; and orders."""
    by_rule = {}
    for entry in DIFFERENCES:
        if ERROR not in (entry.paddle, entry.jaxops):
            by_rule.setdefault(entry.rule, entry)
    results = ["| In jaxops | Example | Paddle gives | jaxops gives |", "|---|---|---|---|"]
    for entry in by_rule.values():
        example = re.sub(r"\bf\b", entry.each_f[0] if entry.each_f else "f", entry.example)
        results.append(f"| {entry.rule} | `{example}` | {entry.paddle} | {entry.jaxops} |")
    accepted, refused = (
        textwrap.fill(" ".join(dict.fromkeys(rules)), 105, break_on_hyphens=False)
        for rules in (
            [entry.rule for entry in DIFFERENCES if entry.paddle == ERROR],
            [entry.rule for entry in DIFFERENCES if entry.jaxops == ERROR],
        )
    )
    orders = ["| Paddle's highest order | Operators |", "|---|---|"]
    orders += [f"| {order} | {_names(names)} |" for order, names in ORDERS.items()]
    return "\n".join(results), accepted, refused, "\n".join(orders)


if __name__ == "__main__":
    print(*markdown_tables(), sep="\n\n")
