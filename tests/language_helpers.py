"""Values and derivatives of what a user writes, by the plain evaluator."""

import numpy as np

from symnet.autodiff import prepare
from symnet.frontend import lift
from symnet.ir import evaluate, ops, substitute
from symnet.transforms import draws


def value(expr, data=None, sizes=None, key=0, training=False, prepared=False):
    """`data` maps Tensors and sympy symbols to arrays. Only a `prepared` graph may hold derivatives."""
    roots = substitute(draws.number_draws([lift(expr)]), {ops.IS_TRAINING: lift(training)})
    values = {lift(leaf): np.asarray(array) for leaf, array in (data or {}).items()}
    result = evaluate(prepare(roots) if prepared else roots, {ops.PRNG_KEY: key, **values}, sizes)[0]
    assert result.ndim == len(roots[0].shape)
    return result


def assert_close(actual, expected, tolerance=1e-12):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
