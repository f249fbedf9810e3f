"""The cast to bf16 or fp16 is unbiased, and the same however a tensor is cut."""

import hashlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from etude.engine.device.rounding import cast, cast_rows

BF16, FP16, PERIOD = torch.bfloat16, torch.float16, 262_139
both = pytest.mark.parametrize("dtype", [BF16, FP16])


def weights(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)) / 10


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("share", [1 / 1024, 0.25, 0.5, 1023 / 1024])
def test_a_weight_rounds_up_with_the_probability_of_its_remainder(share, sign):
    step = 2**-7  # of the grid, between 1 and 2
    rounded = cast(torch.full((PERIOD,), sign * (1 + share * step)), BF16).double() * sign
    assert {*rounded.unique().tolist()} == {1, 1 + step}
    assert float((rounded > 1).double().mean()) == pytest.approx(share, abs=1e-5)


def test_an_update_far_below_the_grid_survives():
    start, direction = weights(700, 800).bfloat16().float(), weights(800, 700).T.sign()
    moved = start + 1e-6 * direction

    def kept(rounded):
        return float(((rounded.double() - start) * direction).mean() / 1e-6)

    assert kept(moved.bfloat16()) < 0.01
    assert kept(cast(moved, BF16)) == pytest.approx(1, abs=0.1)


@both
def test_every_value_on_the_grid_stays_as_it_is(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).repeat(5)
    rounded, numbers = cast(every.float(), dtype), ~every.isnan()
    assert rounded[numbers].view(torch.int16).equal(every[numbers].view(torch.int16))
    assert rounded[~numbers].isnan().all()


@both
def test_a_nan_stays_one_whatever_its_bits(dtype):
    bits = torch.tensor([0x7FFFFFFF, 0x7F800001, -1], dtype=torch.int32).repeat(999)
    assert cast(bits.view(torch.float32), dtype).isnan().all()


@both
@given(st.integers(0, 2 * PERIOD + 50), st.integers(0, PERIOD + 50))
def test_a_shard_is_cast_as_its_part_of_the_whole(dtype, start, length):
    whole, part = weights(2 * PERIOD + 50), slice(start, start + length)
    assert cast(whole[part], dtype, start).equal(cast(whole, dtype)[part])


@both
def test_rows_and_strided_tensors_are_cast_by_their_places(dtype):
    table, ids = weights(9000, 64), torch.tensor([[0, 4095, 4096], [8999, 7, 7]])
    assert cast_rows(table[ids], ids * table.shape[1], dtype).equal(cast(table, dtype)[ids])
    assert cast(table.T, dtype).equal(cast(table.T.contiguous(), dtype))


def test_a_small_step_changes_few_weights():
    before = weights(500, 500)
    changed = cast(before + 1e-6 * before.flip(0).sign(), BF16) != cast(before, BF16)
    assert 0 < changed.float().mean() < 0.03


def test_the_offsets_that_stored_runs_depend_on_do_not_change():
    rounded = cast(1 + torch.arange(PERIOD + 9) / 2**23, BF16).view(torch.int16)
    assert hashlib.sha256(rounded.numpy().tobytes()).hexdigest()[:16] == "9a98e7022cd3b5d7"


def test_in_fp16_a_weight_becomes_one_of_its_two_neighbours():
    values = weights(PERIOD) * torch.logspace(-9, 4, PERIOD)
    grid = torch.arange(0x7C00).to(torch.int16).view(FP16).float()  # every finite size, in order
    below = grid[torch.searchsorted(grid, values.abs(), right=True) - 1]
    above = grid[torch.searchsorted(grid, values.abs())]
    rounded = cast(values, FP16).float() * values.sign()
    assert ((rounded == below) | (rounded == above)).all()


@pytest.mark.parametrize("share", [1 / 1024, 0.25, 1023 / 1024])
@pytest.mark.parametrize(("low", "step"), [(1, 2**-10), (0, 2**-24), (-5 * 2**-24, -(2**-24))])
def test_fp16_is_unbiased_among_its_subnormals_too(low, step, share):
    rounded = cast(torch.full((PERIOD,), low + share * step), FP16).double()
    assert float((rounded.mean() - low) / step) == pytest.approx(share, abs=2e-5)


def test_a_cast_to_fp16_and_then_to_bf16_is_unbiased():
    twice = cast(cast(torch.full((PERIOD,), 1 + 2**-12), FP16), BF16)
    assert float(twice.double().mean() - 1) == pytest.approx(2**-12, rel=0.05)
