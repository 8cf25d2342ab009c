"""Bands of scores that are cut from the products of overlapping chunks."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import attnrewrite
from tests.helpers import INF, check, check_fused, compiled
from tests.patterns.test_random_programs import campaign


def unchanged(x):
    return x


@dataclass(frozen=True)
class Chunked:
    """Each block of `reach` queries is multiplied by the blocks of keys around it."""

    reach: int = 4
    causal: bool = False
    by_unfold: bool = False
    by_matmul: bool = False
    adds_a_mask: bool = False
    fill: float = -INF
    first_slot: int = 0
    value_shift: int = 0
    gap: float = 0.0  # what the skewed weights are padded with
    after_chunks: Callable = unchanged
    after_product: Callable = unchanged
    after_band: Callable = unchanged
    before_skew: Callable = unchanged
    after_skew: Callable = unchanged

    @property
    def slots(self):
        return self.reach * (1 if self.causal else 2) + 1

    def arguments(self, batch=2, heads=3, blocks=5, dim=8):
        tokens = [torch.randn(batch, blocks * self.reach, heads, dim) / dim**0.25 for _ in range(3)]
        return *tokens, (torch.rand(batch, blocks * self.reach) < 0.2) * -1e4

    def chunks(self, x, size):
        if self.by_unfold:
            return x.unfold(1, size, self.reach).mT
        count, strides = (x.size(1) - size) // self.reach + 1, x.stride()
        return x.as_strided((len(x), count, size, x.size(2)), (strides[0], strides[1] * self.reach, *strides[1:]))

    def band(self, q, k, buffer=None, as_it_lies=False):
        """Chunk `n` has blocks `n` and `n + 1`, of the queries and of the keys."""
        (batch, length, heads, _), w, slots = q.shape, self.reach, self.slots
        q, k = (self.after_chunks(self.chunks(x.transpose(1, 2).flatten(0, 1), 2 * w)) for x in (q, k))
        squares = self.after_product(q @ k.mT if self.by_matmul else torch.einsum("gcid,gcjd->gcij", q, k))
        # A row of 4w - 1 makes column c of row i the key at distance c - w.
        wide = F.pad(squares, (w, w), value=self.fill)
        skewed = F.pad(wide.flatten(2), (0, 2 * w)).unflatten(2, (2 * w, 4 * w + 1))[..., self.first_slot :]
        band = squares.new_full((batch * heads, length // w, w, slots), self.fill) if buffer is None else buffer
        band[:, 0] = skewed[:, 0, :w, :slots]
        band[:, 1:] = skewed[:, :, w:, :slots]
        if not self.causal:  # those rows still lack the keys of the block behind them
            behind = torch.arange(w, device=q.device)[:, None] + torch.arange(slots, device=q.device) >= 2 * w
            band[:, 1:-1] = torch.where(behind, skewed[:, 1:, :w, :slots], band[:, 1:-1])
        band = self.after_band(band)
        return band if as_it_lies else band.view(batch, heads, length, slots).transpose(1, 2)

    def weigh(self, weights, v):
        w, columns = self.reach, self.slots + self.reach - 1
        weights = F.pad(self.before_skew(weights), (0, w), value=self.gap)
        weights = self.after_skew(weights.flatten(2)[..., : w * columns].unflatten(2, (w, columns)))
        before, after = w + self.value_shift, self.slots - 1 - w - self.value_shift
        values = F.pad(v.transpose(1, 2).flatten(0, 1), (0, 0, before, after), value=-1)
        return (weights @ self.chunks(values, columns)).view(v.transpose(1, 2).shape)

    def __call__(self, q, k, v, padding):
        scores = self.band(q, k)
        if self.adds_a_mask:
            padding = padding.detach()[:, :, None, None]
            scores += self.band(torch.ones_like(padding), padding)
        weights = scores.softmax(-1).transpose(1, 2)
        return self.weigh(weights.reshape(len(q) * q.size(2), -1, self.reach, self.slots), v)


def written(index, value):
    def edit(x):
        x = F.pad(x, (0, 0))
        x[index] = value(x) if callable(value) else value
        return x

    return edit


FUSED = {
    "plain": Chunked(),
    "causal": Chunked(causal=True),
    "by unfold and matmul": Chunked(by_unfold=True, by_matmul=True),
    "with a band of padding": Chunked(adds_a_mask=True),
    "with a finite fill": Chunked(fill=-30.0),
    "with values of other tokens": Chunked(value_shift=1),
    "with a constant mask": Chunked(after_skew=lambda x: x.masked_fill(torch.ones(x.shape[-2:]) < 1e-9, 0)),
    "with steps that change nothing": Chunked(after_band=written((slice(None), 0, 0, 0), -INF)),
}
LOOK_ALIKES = {
    "slots that start elsewhere": Chunked(first_slot=1),
    "weights in the gaps": Chunked(gap=0.1),
    "one score overwritten": Chunked(after_product=written((slice(None), 1, 5, 2), 0.0)),
    "one sample overwritten": Chunked(after_product=written(1, 0.0)),
    "a part of one sample overwritten": Chunked(after_skew=written((1, 0), 0.0)),
    "two rows swapped": Chunked(after_product=lambda x: torch.cat([x[:, :, 1:2], x[:, :, :1], x[:, :, 2:]], 2)),
    "samples rotated": Chunked(after_product=lambda x: torch.cat([x[1:], x[:1]])),
    "samples shifted by a pad": Chunked(after_product=lambda x: F.pad(x, (0, 0, 0, 0, 0, 0, 1, -1))),
    "weights of rotated samples": Chunked(after_skew=lambda x: torch.cat([x[1:], x[:1]])),
    "a mask for the last sample": Chunked(
        after_skew=lambda x: x.masked_fill((torch.arange(len(x)) == 5).view(-1, 1, 1, 1), 0)
    ),
    "detached scores": Chunked(after_product=written((slice(None), 0), lambda x: x[:, 0].detach() + 0)),
    "scaled squares": Chunked(after_product=lambda x: x * torch.arange(1, 9)),
    "weights that are doubled": Chunked(after_skew=lambda x: F.pad(x, (0, 0)).mul_(2)),
}


@pytest.mark.parametrize("name", FUSED)
def test_the_chunks_go(name):
    site = check_fused(FUSED[name], *FUSED[name].arguments())
    assert "diagonals of its chunks" in site.reason and site.mask.startswith("band")


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes(name):
    (site,) = check(LOOK_ALIKES[name], *LOOK_ALIKES[name].arguments())
    assert not site.rewritten and "a band of keys" in site.reason


def test_a_random_mask_is_no_constant():
    """It hardly ever drops a weight, so its value in one call would pass the proof."""
    code = Chunked(after_skew=lambda x: x.masked_fill(torch.rand(x.shape[-2:]) < 1e-9, 0))
    assert not any(site.rewritten for site in check(code, *code.arguments()))


@pytest.mark.parametrize("step", ["after_product", "after_band", "after_skew"])
@pytest.mark.parametrize("use", [unchanged, lambda x: x.clamp(-9, 9).sum()], ids=["returned", "summed"])
def test_a_step_that_is_used_again_stays(step, use):
    def fn(*args):
        kept = []
        return Chunked(**{step: lambda x: kept.append(x) or x})(*args), *map(use, kept)

    assert not any(site.rewritten for site in check(fn, *Chunked().arguments()))


def without_grad(x):
    with torch.no_grad():
        return x.view(x.shape)


def as_bits(x):
    return x.view(torch.int32).view(x.dtype)


@pytest.mark.parametrize("step", ["after_chunks", "after_product", "after_band", "before_skew", "after_skew"])
@pytest.mark.parametrize("stop", [without_grad, as_bits, torch.detach])
def test_a_view_that_stops_the_gradient_stays(step, stop):
    code = Chunked(**{step: stop})
    check(lambda q, k, v, padding: code(q, k, v, padding) + v.sum(), *code.arguments(), wide=False)


def test_a_buffer_may_lend_its_shape_ahead_of_the_product():
    code = Chunked(causal=True)

    def fn(q, k, v, padding):
        ones = torch.ones_like(buffer := q.new_empty(6, 5, code.reach, code.slots))
        scores = code.band(q, k, buffer.fill_(-INF), as_it_lies=True)
        return code.weigh(scores.softmax(-1), v), ones

    check(fn, *code.arguments())


def test_a_band_with_gaps_keeps_them():
    """So `contiguous` copies it, and the edit does not reach it."""
    code, wider = Chunked(causal=True), Chunked(causal=True, after_band=lambda x: F.pad(x, (0, 1))[..., :-1])

    def fn(q, k, v, padding):
        bias = wider.band(q.detach()[..., :1], k.detach()[..., :1], as_it_lies=True)
        scores = code.band(q, k, as_it_lies=True) + bias.contiguous().mul_(3) + bias
        return code.weigh(scores.softmax(-1), v)

    check(fn, *code.arguments())


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_the_queries_may_be_edited_before_the_backward_pass(compiler):
    """The product of chunks keeps a copy of them."""

    def edited(fn):
        def call(q, *rest):
            out = fn(own := q.transpose(1, 2).contiguous().transpose(1, 2), *rest)
            own.mul_(3)
            return out

        return call

    code = Chunked()
    check_fused(edited(code), *code.arguments(), rewritten=edited(compiled(code, compiler=compiler)))


def test_lengths_that_vary_are_left_alone():
    (site,) = check(Chunked(), *Chunked().arguments(), dynamic=True)
    assert not site.rewritten and "fixed sizes" in site.reason


@campaign(0.15)
@given(
    st.builds(Chunked, st.integers(2, 9), st.booleans(), st.booleans(), st.booleans(), st.booleans()),
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(2, 6), st.sampled_from([4, 8, 24])),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.booleans(),
)
def test_random_sizes(code, sizes, dtype, train):
    torch._dynamo.reset()
    check_fused(code, *(x.to(dtype) for x in code.arguments(*sizes)), train=train)


@pytest.mark.parametrize("options", [{"compiler": "inductor"}, {"verify": True}], ids=str)
def test_options(options):
    check_fused(code := Chunked(adds_a_mask=True), *code.arguments(), **options)


def test_a_stored_program():
    code = Chunked(adds_a_mask=True)
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, *args: code(*args)})()
    with attnrewrite.record() as report:
        stored = attnrewrite.rewrite(torch.export.export(module, code.arguments()), options={"force": True})
    assert [site.rewritten for site in report.sites] == [True]
    check(code, *code.arguments(), rewritten=stored.module())


@pytest.mark.parametrize(("batch", "length", "has_global_tokens"), [(2, 48, False), (1, 16, False), (2, 32, True)])
def test_longformer(batch, length, has_global_tokens):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.LongformerConfig(**sizes, attention_window=16, vocab_size=50, initializer_range=0.3)
    model = transformers.LongformerModel(config, add_pooling_layer=False).eval()
    real, is_global = torch.ones(batch, length, dtype=torch.long), torch.zeros(batch, length, dtype=torch.long)
    real[-1, length // 2 + 1 :], is_global[:, 0] = 0, has_global_tokens

    def encode(x):
        return model.to(x.dtype)(inputs_embeds=x, attention_mask=real, global_attention_mask=is_global)[0]

    def rewritten(x):
        return compiled(model)(inputs_embeds=x, attention_mask=real, global_attention_mask=is_global)[0]

    sites = check(encode, torch.randn(batch, length, 32), rewritten=rewritten)
    assert has_global_tokens or [site.rewritten for site in sites] == [True, True]
