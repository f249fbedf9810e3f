"""A tree's attention equals a dense mask's, and never holds a prefix once for each branch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from etude.engine.attention import cascade, tiles
from etude.engine.attention.interface import Layer
from etude.engine.attention.tree import TokenSequence, Tree
from etude.engine.attention.tree_layout import TreeLayout

import flash_stand_in

CPU = torch.device("cpu")
# A line is a few words of some tokens each, so lines share prefixes on several levels.
WORDS = [(1,) * 9, (2,) * 33, (3,) * 12, (4,)]
TREES = st.lists(st.lists(st.sampled_from(WORDS), min_size=1, max_size=4), min_size=1, max_size=8)


def dense(tree, layer, query, key, value):
    seen, places = torch.zeros(len(query), len(key), dtype=torch.bool), torch.tensor(tree.positions)
    for segment in tree.segments:
        along = [index for n in segment.path for index in tree.segments[n].span]
        seen[segment.span.start : segment.span.stop, along] = True
    distance = places[:, None] - places
    seen &= (distance >= 0) & (distance < (layer.window or 10**6))
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * layer.scale
    if layer.softcap:
        scores = layer.softcap * torch.tanh(scores / layer.softcap)
    total = (weights := scores.exp() * seen).sum(-1, keepdim=True)
    if layer.sinks is not None:
        total = total + layer.sinks.exp()[:, None, None]
    return torch.einsum("hqk,khd->qhd", weights / total, value)


def error(lines, window, softcap, sinks, width, dtype, **kernels):
    tree = Tree([TokenSequence(sum(words, ())) for words in lines])
    torch.manual_seed(0)
    shapes = [(len(tree.tokens), *rest) for rest in ((4, 8), (2, 8), (2, width))] + [(4,)] * sinks
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    gradient, results = torch.randn(len(tree.tokens), 4, width), []
    for attend, kind in (
        (TreeLayout(tree, CPU).attend, dtype),
        (lambda *arguments: dense(tree, *arguments), torch.float64),
    ):
        leaves = [x.to(kind).clone().requires_grad_() for x in inputs]
        output = attend(Layer(0, 0.4, window, softcap, *leaves[3:], **kernels), *leaves[:3])
        results.append([output, *torch.autograd.grad(output, leaves, gradient.to(kind))])
    return max(
        float((a - b).detach().norm() / (1 + b.detach().norm()))
        for a, b in zip(*results, strict=True)
    )


def take_products(patch, *, taken):
    """Whether a backward in bf16 takes explicit products, whatever this processor has."""
    patch.setattr(tiles, "_has_vector_bf16", lambda: taken)
    patch.setattr(tiles, "_SCORES", 0)
    patch.setattr(tiles, "_KEYS", 11)


@pytest.mark.parametrize(("block", "products"), [(5, False), (5, True), (256, False)])
@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    TREES, st.sampled_from([None, 2, 7, 40]), st.sampled_from([None, 1.5]), st.booleans(),
    st.sampled_from([8, 8, 6]),
)  # fmt: skip
def test_outputs_and_gradients_equal_a_dense_mask(
    block, products, lines, window, softcap, sinks, width
):
    with pytest.MonkeyPatch.context() as patch:
        take_products(patch, taken=products)
        patch.setattr(tiles, "_BLOCK", block)
        assert error(lines, window, softcap, sinks, width, torch.float32) < 1e-5
        assert error(lines, window, softcap, sinks, width, torch.bfloat16) < 0.04


@settings(max_examples=25, derandomize=True, deadline=None)
@given(TREES, st.sampled_from([None, None, 7]), st.booleans())
def test_flash_equals_a_dense_mask(lines, window, sinks):
    with flash_stand_in.kernels() as calls:
        assert error(lines, window, None, sinks, 8, torch.float32, use_flash=True) < 1e-5
        assert error(lines, window, None, sinks, 8, torch.bfloat16, use_flash=True) < 0.01
    assert calls["backward"]


def test_scores_in_the_thousands_keep_their_differences_in_a_bf16_backward(monkeypatch):
    """Qwen 2 has such scores. Rounded to bf16, they would be out by several units."""
    take_products(monkeypatch, taken=True)
    monkeypatch.delattr(tiles, "_fused_backward")
    torch.manual_seed(0)
    query, key, value, gradient = torch.randn(4, 40, 2, 8).bfloat16()
    query[..., 0] = key[..., 0] = 80
    tree = Tree([TokenSequence(tuple(range(40)))])
    output = TreeLayout(tree, CPU).attend(
        Layer(0, 0.4, None, None), query, key, value.requires_grad_()
    )
    exact = [x.detach().double().transpose(0, 1).requires_grad_() for x in (query, key, value)]
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=True, scale=0.4)
    output.backward(gradient)
    expected.backward(gradient.double().transpose(0, 1))
    assert value.grad.dist(exact[2].grad.transpose(0, 1)) < 0.01 * exact[2].grad.norm()


def test_an_explicit_forward_and_its_backward_weigh_large_scores_alike():
    """Each query's weights sum to 1, so the values' gradients sum to those of the outputs."""
    torch.manual_seed(0)
    query, key = torch.randn(2, 40, 2, 8).bfloat16()
    query[..., 0] = key[..., 0] = 30
    value = torch.randn(40, 2, 6).bfloat16().requires_grad_()  # of another width, as in MLA
    layout = TreeLayout(Tree([TokenSequence(tuple(range(40)))]), CPU)
    output = layout.attend(Layer(0, 0.4, None, None), query, key, value)
    output.backward(torch.eye(40, 6)[:, None].expand_as(output).bfloat16())
    torch.testing.assert_close(value.grad.float().sum(0), torch.ones(2, 6), atol=0.02, rtol=0)


def chain(depth):
    """Lines that leave one trunk at `depth` places."""
    return [[(1,) * 9] * n + [(2,) * 9] for n in range(1, depth + 2)]


def test_rounding_does_not_add_up_over_a_deep_tree():
    with flash_stand_in.kernels():
        assert error(chain(40), None, None, False, 8, torch.bfloat16, use_flash=True) < 0.0042


@pytest.mark.slow
def test_one_compiled_merge_serves_trees_of_several_depths_and_sizes():
    options = {"use_flash": True, "fused": True}
    with flash_stand_in.kernels():
        assert error(chain(1), None, None, True, 8, torch.bfloat16, **options) < 0.01
        with torch.compiler.set_stance("fail_on_recompile"):
            for depth in (2, 3):
                assert error(chain(depth), None, None, True, 8, torch.bfloat16, **options) < 0.01


@pytest.mark.parametrize("window", [None, 1024])
def test_a_system_prompts_keys_are_not_held_for_each_branch(window, monkeypatch):
    system = tuple(range(4000))
    tree = Tree(
        [TokenSequence((*system, *[p] * 17, *[r] * 24)) for p in range(64) for r in range(8)]
    )
    given, kept, inputs = [], [], cascade.PartialAttention.inputs

    def watched(*arguments):
        given.append(len((found := inputs(*arguments))[1]))
        return found

    def keep(tensor):
        kept.append(tensor.numel())
        return tensor.detach()

    monkeypatch.setattr(cascade.PartialAttention, "inputs", watched)
    query, key, value = torch.randn(3, len(tree.tokens), 1, 4, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        layer = Layer(0, 1.0, window, None)
        TreeLayout(tree, CPU).attend(layer, query, key, value).sum().backward()
    assert max(given) <= len(tree.tokens) == 17_376
    assert sum(kept) == 4 * key.numel() + len(key)  # the inputs, the output and its log-sum-exp
