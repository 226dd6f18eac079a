"""In-place changes to what `model.params` returns."""

import copy
import gc
import operator
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import symnet as sn

START = np.arange(60.0).reshape(3, 20)  # Its rows are padded in the model's memory.
W, b = sn.Param("W", init=START), sn.Param("b", init=1.0)


def create_model(**options):
    return sn.compile(sn.sum(W) + b, **options)


FORWARDED = [
    lambda array: operator.setitem(array, (1, 2), 5),
    lambda array: operator.setitem(array, 1, np.ones((1, 20))),
    lambda array: operator.setitem(array[2], slice(None, None, -3), np.arange(7)),
    lambda array: operator.setitem(array.T[::-1], 0, [7, 8, 9]),
    lambda array: operator.setitem(array.reshape(-1), [3, 50], -1),
    lambda array: operator.setitem(array, array > 30, 0),
    lambda array: operator.setitem(array, array > 100, 0),
    lambda array: operator.imul(array, 0.5),
    lambda array: operator.isub(array[1], array[0]),
    lambda array: [operator.iadd(row, 1) for row in array],
    lambda array: array.fill(3),
    lambda array: np.clip(array, 5, 10, out=array),
    lambda array: np.negative(array, out=array, where=array < 7),
    lambda array: np.add.at(array, ([0, 0], [1, 1]), 2),
]


@pytest.mark.parametrize("dtype", [None, "float64"])
@pytest.mark.parametrize("mutate", FORWARDED, ids=range(len(FORWARDED)))
def test_in_place_change_reaches_the_model(mutate, dtype):
    model = create_model(dtype=dtype)
    array, expected = model.params[W], START.copy()
    for _ in range(2):
        mutate(array)
        mutate(expected)
    assert_array_equal(array, expected)
    assert_array_equal(model.params[W], expected)
    assert model.loss({}) == expected.sum() + 1


@pytest.mark.parametrize(
    "mutate",
    [
        lambda array: np.copyto(array, 0),
        lambda array: np.fill_diagonal(array, 0),
        lambda array: operator.setitem(array.flat, 0, 5),
        lambda array: operator.setitem(np.asarray(array), 0, 5),
        lambda array: array.put(0, 5),
        lambda array: array.sort(),
        lambda array: array.setflags(write=True),
    ],
)
def test_other_writes_raise(mutate):
    with pytest.raises(ValueError, match="(?i)read-only|writeable"):
        mutate(create_model().params[W])


def test_scalars_and_iteration_write_through():
    model = create_model()
    model.params[b] += 1
    model.params[W][0, 0] += 4
    for value in model.params.values():
        value *= 2
    model.params[b][...] += 1
    assert (model.params[b], model.params[W][0, 0], model.params[W][0, 1]) == (5, 8, 2)


def test_edit_and_assign_back():
    model = create_model()
    best = model.params.copy()
    weights = model.params[W]
    weights[0] = 5
    model.params[W] = weights
    weights[1] = 6
    assert_array_equal(model.params[W][:, 0], [5, 6, 40])
    model.params = best
    assert_array_equal(model.params[W], START)


@pytest.mark.parametrize(("value", "message"), [(np.nan, "not a number"), (-1, "outside its bounds"), ("1", "text")])
def test_invalid_element_changes_nothing(value, message):
    model = create_model(bounds={W: (0, None)})
    array = model.params[W]
    with pytest.raises(sn.SymnetError, match=message):
        array[0, 1] = value
    assert array[0, 1] == model.params[W][0, 1] == 1


def test_earlier_value_is_unchanged_and_refuses_writes():
    model = create_model()
    before, frozen = model.params[W], model.params[b]
    model.fit(optimizer=sn.SGD(1), epochs=1, frozen=b)
    assert_array_equal(before, START)
    with pytest.raises(ValueError, match="has changed since this array was read"):
        before -= model.params[W]
    frozen += 1
    assert model.params[b] == 2
    assert_array_equal(model.params[W], START - 1)


@pytest.mark.parametrize(
    "derive",
    [
        *(np.array, copy.copy, copy.deepcopy, lambda array: pickle.loads(pickle.dumps(array))),
        *(lambda array: array.copy(), lambda array: array + 0, lambda array: array[[0, 1]]),
        *(lambda array: array.astype(np.float32), lambda array: array.flatten(), lambda array: array.T.reshape(-1)),
    ],
)
def test_derived_array_is_independent(derive):
    model = create_model()
    derived = derive(model.params[W])
    derived[0] = 100
    derived += 1
    assert derived.flat[0] == 101
    assert_array_equal(model.params[W], START)


def test_value_does_not_keep_the_model_alive():
    model = create_model()
    array, state = model.params[W], weakref.ref(model.training_state)
    del model
    gc.collect()
    array[0] = 5
    assert state() is None and array[0, 1] == 5 and repr(array).startswith("array(")


def test_assignment_needs_a_mapping():
    with pytest.raises(sn.SymnetError, match="takes a mapping"):
        create_model().params = [START, 1.0]
