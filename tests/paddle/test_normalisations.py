import inspect
import math

import numpy as np
import pytest

from tests.paddle.agreement import assert_same, assert_same_gradients
from tests.paddle.differences import ORDER_OF

RNG = np.random.default_rng(0)
X, Y = RNG.normal(0, 2, (2, 2, 3, 4))
CHANCES = RNG.dirichlet(np.ones(4), (2, 3))
LABEL = np.array([[0, 3, 1], [2, 2, 0]])
WEIGHT = np.array([0.5, 2, 1.25, 0.75])
BCE = "binary_cross_entropy_with_logits"
NAMES = [
    "softmax",
    "log_softmax",
    "logsumexp",
    "logaddexp",
    "cross_entropy",
    BCE,
    "layer_norm",
    "norm",
]


def compare(ours, theirs, name, *arguments, moving=1, tolerance=1e-11, **options):
    """Float32 values, then every order in float64 along the first ``moving`` arguments."""

    def call(library, *xs, dtype=np.float64):
        def convert(x):
            if not isinstance(x, np.ndarray):
                return x
            tensor = library.tensor(x, dtype if x.dtype.kind == "f" else None)
            return tensor.detach() if library is theirs else tensor

        keywords = {key: convert(x) for key, x in options.items()}
        return getattr(library, name)(*xs, *map(convert, arguments[len(xs) :]), **keywords)

    assert_same(ours, theirs, lambda library: call(library, dtype=np.float32), 2e-6)
    assert_same_gradients(ours, theirs, call, arguments[:moving], ORDER_OF[name], tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_parameters_have_paddles_names_order_and_defaults(ours, theirs, name):
    def parameters(library):
        found = inspect.signature(getattr(library, name)).parameters.values()
        return [(p.name, p.default) for p in found if p.name not in ("name", "out")]

    assert parameters(ours) == parameters(theirs)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("options", [{}, {"axis": 0}, {"axis": -2, "dtype": "float64"}], ids=str)
def test_softmax(ours, theirs, name, options):
    compare(ours, theirs, name, X, **options)


@pytest.mark.parametrize(
    "options", [{}, {"axis": 1}, {"axis": []}, {"axis": [0, -1], "keepdim": True}], ids=str
)
def test_logsumexp(ours, theirs, options):
    compare(ours, theirs, "logsumexp", X, **options)


def test_logaddexp(ours, theirs):
    compare(ours, theirs, "logaddexp", X, Y[0, :, :1], moving=2)


HARD = {
    "defaults": (LABEL, {}),
    "sum": (LABEL, {"reduction": "sum"}),
    "none": (LABEL, {"reduction": "none"}),
    "none, with the axis": (LABEL[..., None], {"reduction": "none"}),
    "axis": (LABEL[:, [0, 1, 2, 0]] % 3, {"axis": 1, "weight": WEIGHT[:3], "reduction": "none"}),
    "weight": (LABEL, {"weight": WEIGHT}),
    "ignored": (LABEL, {"ignore_index": 2}),
    "ignored by default": (np.where(LABEL == 2, -100, LABEL), {"reduction": "sum"}),
    "ignored, weight": (np.where(LABEL == 2, -100, LABEL), {"weight": WEIGHT}),
    "smoothed": (LABEL, {"label_smoothing": 0.25, "reduction": "none"}),
    "smoothed, weight": (LABEL, {"label_smoothing": 0.25, "weight": WEIGHT}),
}
SOFT = {
    "soft": (CHANCES, {"soft_label": True, "reduction": "none"}),
    "soft, weight": (CHANCES, {"soft_label": True, "weight": WEIGHT}),
    "soft, axis": (
        RNG.dirichlet(np.ones(3), (2, 4)).swapaxes(1, 2),
        {"soft_label": True, "axis": 1},
    ),
    "soft, smoothed": (CHANCES, {"label_smoothing": 0.25}),
}


@pytest.mark.parametrize(("label", "options"), (HARD | SOFT).values(), ids=HARD | SOFT)
def test_cross_entropy(ours, theirs, label, options):
    # Paddle smooths hard labels in float32.
    tolerance = 1e-7 if "label_smoothing" in options else 1e-11
    compare(ours, theirs, "cross_entropy", X, label, tolerance=tolerance, **options)


@pytest.mark.parametrize("label", [LABEL, CHANCES[::-1]], ids=["hard", "soft"])
def test_cross_entropy_of_probabilities(ours, theirs, label):
    options = {"use_softmax": False, "soft_label": label is not LABEL}
    compare(ours, theirs, "cross_entropy", CHANCES, label, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "none", "weight": WEIGHT}, {"reduction": "sum", "pos_weight": WEIGHT}],
    ids=["defaults", "weight", "pos_weight"],
)
def test_binary_cross_entropy(ours, theirs, options):
    label = CHANCES.copy()
    # Paddle's mean counts a label of -100, which is among the differences.
    label[0, 0] = 0, 1, -100 if "reduction" in options else 1, 0.5
    compare(ours, theirs, BCE, X, label, **options)


@pytest.mark.parametrize(
    ("shape", "affine", "options"),
    [(4, [], {}), ([4], [WEIGHT], {"epsilon": 2.0**-12}), ((3, 4), Y.reshape(2, 12), {})],
    ids=["defaults", "weight", "two axes"],
)
def test_layer_norm(ours, theirs, shape, affine, options):
    def normalized(library, x, *affine):
        return library.layer_norm(x, shape, *affine, **options)

    operands = [X.copy(), *affine]
    operands[0][0, 0, 0] = 60  # An outlier takes the rules' other path.
    assert_same(
        ours,
        theirs,
        lambda lib: normalized(lib, *(lib.tensor(x, np.float32) for x in operands)),
        2e-6,
    )
    assert_same_gradients(ours, theirs, normalized, operands, ORDER_OF["layer_norm"], 1e-11)


@pytest.mark.parametrize("p", [None, "fro", 1, 4, 0.5, -1, math.inf, -math.inf])
@pytest.mark.parametrize("options", [{}, {"axis": 1, "keepdim": True}], ids=str)
def test_vector_norms(ours, theirs, p, options):
    # Paddle rounds 1/p to float32, and adds 1e-12 to the norm in its gradient.
    compare(ours, theirs, "norm", X, p=p, tolerance=1e-9, **options)


@pytest.mark.parametrize("p", [None, "fro", "nuc", -2, 1, -1, math.inf, -math.inf])
def test_matrix_norms(ours, theirs, p):
    compare(ours, theirs, "norm", X, p=p, axis=(2, 0), keepdim=p in ("nuc", 1), tolerance=1e-9)


def test_other_norms(ours, theirs):
    def norms(library):
        x = library.tensor(np.where(X > 1, 0, X))
        return [
            library.norm(x, 0, 1),
            library.norm(x, 4, [0, 1, 2]),
            library.norm(library.tensor(X, np.float32), dtype="float64"),
            library.norm(library.tensor(X + 1j * Y), axis=-1),
            library.norm(library.tensor(X[0]), "nuc"),
            library.norm(library.tensor([]), -math.inf),
        ]

    assert_same(ours, theirs, norms, 1e-12)
