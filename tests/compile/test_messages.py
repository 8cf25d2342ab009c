"""A message between the two products is emitted after the graph, as eager would have worded it."""

import logging
import sys
import warnings

import pytest
import torch

import attnrewrite
from tests.helpers import check_fused, compiled, qkv, scores

log = logging.getLogger("a_model")


def helper(s, count):
    print("in a helper", s.size(-1), count)


def warns_and_catches(s, count):
    try:
        warnings.warn("caught", FutureWarning, stacklevel=1)
    except FutureWarning:
        count.add_(1)


def prints_a_list(s, count):
    items = [1]
    print(items)
    items.append(2)


def prints_elsewhere(s, count):
    usual, sys.stdout = sys.stdout, sys.stderr
    print("text")
    sys.stdout = usual


DEFERRED = {
    "print": lambda s, count: print("scores", s.shape, s.dtype, count, sep="|", end="!\n"),
    "f-string": lambda s, count: print(f"{s.shape} after {count}"),
    "helper": helper,
    "logger": lambda s, count: log.warning("%s keys, %s", s.size(-1), count),
    "logging": lambda s, count: logging.error("count is %s", count),
    "warning": lambda s, count: warnings.warn(f"{s.size(-1)} keys", category=FutureWarning),  # noqa: B028
    "several": lambda s, count: (print(1), log.error("2"), print(3, count)),
}
KEPT = {
    "the scores": lambda s, count: print(s.detach()),
    "a file": lambda s, count: print("text", file=sys.stderr),
    "another stream": prints_elsewhere,
    "a list": prints_a_list,
    "a stack level": lambda s, count: log.warning("text", stacklevel=1),
    "a warning that is caught": warns_and_catches,
}


def attention_with(message):
    def attention(q, k, v, count):
        s = scores(q, k)
        message(s, count)
        count.add_(1)
        return s.softmax(-1) @ v

    return attention


@pytest.fixture
def emitted(capsys, caplog):
    def by(fn, calls):
        count = torch.zeros((), dtype=torch.int64)
        caplog.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            outputs = [fn(*args, count) for args in calls]
        records = [(x.name, x.levelno, x.message, x.pathname, x.lineno, x.funcName) for x in caplog.records]
        records = [x for x in records if x[0] in ("root", log.name)]
        notes = [(str(x.message), x.filename, x.lineno) for x in caught if x.category is FutureWarning]
        return outputs, (capsys.readouterr(), records, notes)

    return by


@pytest.mark.parametrize("name", [*DEFERRED, *KEPT])
def test_the_messages_are_eagers(name, emitted):
    fn, calls = attention_with((DEFERRED | KEPT)[name]), [qkv(n) for n in (24, 24, 30, 36)]
    with attnrewrite.record() as report:
        outputs, messages = emitted(compiled(fn), calls)
    wanted_outputs, wanted_messages = emitted(fn, calls)
    torch.testing.assert_close(outputs, wanted_outputs)
    assert messages == wanted_messages
    assert {site.rewritten for site in report.sites} == ({True} if name in DEFERRED else set())
    assert bool(report.warnings) == (name in KEPT)
    assert not torch._dynamo.config.reorderable_logging_functions


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_gradients(compiler):
    def fn(q, k, v):
        weights = scores(q, k).softmax(-1)
        print("queries", q.mean())
        return weights @ v

    check_fused(fn, *qkv(), compiler=compiler)
