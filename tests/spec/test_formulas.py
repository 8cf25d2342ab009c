import json
import operator
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attnrewrite.spec import AttentionSpec, linear, masks, parse
from attnrewrite.spec import algebra as al
from attnrewrite.spec.evaluate import Block
from attnrewrite.spec.expr import KEY, MINUS_INF, QUERY, SCORE, const, load, size

N = 7
I, J = torch.arange(N)[:, None].expand(N, N), torch.arange(N).expand(N, N)  # noqa: E741


def both(build, compute):
    """Pairs of a formula and the same values computed without any simplification."""
    return lambda *pairs: (build(*(x for x, _ in pairs)), compute(*(value for _, value in pairs)))


def constants(low, high):
    return st.integers(low, high).map(lambda n: (const(n), torch.full((N, N), n)))


integers = st.deferred(
    lambda: (
        st.sampled_from([(QUERY, I), (KEY, J), (size(0), torch.full((N, N), 5))])
        | constants(-4, 4)
        | st.builds(both(al.add, operator.add), integers, integers)
        | st.builds(both(al.sub, operator.sub), integers, integers)
        | st.builds(both(al.mul, operator.mul), integers, constants(-3, 3) | integers)
        | st.builds(both(al.floordiv, operator.floordiv), integers, constants(1, 3))
        | st.builds(both(al.mod, operator.mod), integers, constants(1, 3))
        | st.builds(both(lambda x: al.apply("abs", x), abs), integers)
        | st.builds(both(al.where, torch.where), conditions, integers, integers)
    )
)
conditions = st.deferred(
    lambda: (
        st.builds(both(al.le, operator.le), integers, integers)
        | st.builds(both(al.lt, operator.lt), integers, integers)
        | st.builds(both(al.eq, operator.eq), integers, integers)
        | st.builds(both(al.not_, operator.invert), conditions)
        | st.builds(both(al.and_, operator.and_), conditions, conditions)
        | st.builds(both(al.or_, operator.or_), conditions, conditions)
        | st.builds(both(al.where, torch.where), conditions, conditions, conditions)
    )
)


def values(x):
    return Block.whole((1, 1, N, N), [], [5], torch.device("cpu"))(x).expand(1, 1, N, N)[0, 0]


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(integers | conditions)
def test_simplifying_keeps_values_and_bounds_hold(pair):
    x, want = pair
    assert torch.equal(values(x), want)
    if x.kind == "int":
        low, high = linear.bounds(x, {QUERY: N, KEY: N})
        assert low <= want.min().item() and want.max().item() <= high
    else:
        band, rest = masks.split_band(x)
        sides = [values(rest), values(band.low or const(-N)) <= J - I, values(band.high or const(N)) >= J - I]
        assert torch.equal(torch.stack(sides).all(0), want)


def test_digits_join_again():
    assert al.add(al.mul(al.floordiv(KEY, size(0)), size(0)), al.mod(KEY, size(0))) is KEY


def test_matrix_loads_depend_on_the_query_and_the_key():
    row, column, table = (load(n, "float", (x,)) for n, x in enumerate((QUERY, KEY, al.sub(QUERY, KEY))))
    matrix = load(3, "bool", (QUERY, KEY))
    assert masks.matrix_loads(al.add(row, column)) == []
    assert masks.matrix_loads(al.add(row, table), matrix, table) == [table, matrix]


SPEC = AttentionSpec(al.where(load(0, "bool", (KEY,)), al.mul(SCORE, const(0.1)), MINUS_INF), dropout=0.5)


def test_a_spec_survives_as_text():
    assert parse(SPEC.text) == SPEC
    json.loads(SPEC.text, parse_constant=pytest.fail)


FORMAT_1 = (
    '{"format":1,"softmax":true,"zero_nan_rows":false,"dropout":0.0,"coarse":true,"fill_dtype":null,"lengths":[24,32],'
    '"frozen":"5d41","occupancy":0.25,"jagged":null,"nodes":[["var","float","score",[]],["var","int","i",[]],'
    '["var","int","j",[]],["load","bool",0,[1,2]],["const","float",1.0,[]]],"roots":[0,3,4]}'
)
HINTED = AttentionSpec(SCORE, load(0, "bool", (QUERY, KEY)), bfloat16_scores=True).with_hints(
    lengths=(24, 32), frozen="5d41", occupancy=0.25
)


def test_the_text_of_the_first_release_still_parses():
    assert parse(FORMAT_1) == HINTED and not parse(FORMAT_1).confines_nan


@pytest.mark.parametrize("confines_nan", [False, True])
def test_the_text_keeps_hints_and_the_keys_of_format_1(confines_nan):
    spec = replace(HINTED, confines_nan=confines_nan)
    assert parse(spec.text) == spec
    assert json.loads(spec.text) == json.loads(FORMAT_1) | {"confines_nan": confines_nan}


def test_new_formulas_and_hints_keep_nan_confined():
    assert replace(SPEC, confines_nan=True).with_formulas(*HINTED.formulas).with_hints(frozen=None).confines_nan


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"j"', '"print(1)"'),
        ('"mul"', '"system"'),
        ("0.1", '"1;x"'),
        ('"format":1', '"format":2'),
        ("0.5", "1.5"),
        ('"confines_nan":false', '"confines_nan":0'),
        ("{", ""),
    ],
)
def test_other_text_is_refused(old, new):
    with pytest.raises(ValueError, match="not a valid attention spec"):
        parse(SPEC.text.replace(old, new))
