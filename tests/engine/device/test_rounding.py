"""The cast to bf16 is unbiased, and the same however a tensor is cut."""

import hashlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from etude.engine.device.rounding import cast, cast_rows

BF16, PERIOD = torch.bfloat16, 262_139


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


def test_every_value_on_the_grid_stays_as_it_is():
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(BF16).repeat(5)
    rounded, numbers = cast(every.float(), BF16), ~every.isnan()
    assert rounded[numbers].view(torch.int16).equal(every[numbers].view(torch.int16))
    assert rounded[~numbers].isnan().all()


def test_a_nan_stays_one_whatever_its_bits():
    bits = torch.tensor([0x7FFFFFFF, 0x7F800001, -1], dtype=torch.int32).repeat(999)
    assert cast(bits.view(torch.float32), BF16).isnan().all()


@given(st.integers(0, 2 * PERIOD + 50), st.integers(0, PERIOD + 50))
def test_a_shard_is_cast_as_its_part_of_the_whole(start, length):
    whole, part = weights(2 * PERIOD + 50), slice(start, start + length)
    assert cast(whole[part], BF16, start).equal(cast(whole, BF16)[part])


def test_rows_and_strided_tensors_are_cast_by_their_places():
    table, ids = weights(9000, 64), torch.tensor([[0, 4095, 4096], [8999, 7, 7]])
    assert cast_rows(table[ids], ids, BF16).equal(cast(table, BF16)[ids])
    assert cast(table.T, BF16).equal(cast(table.T.contiguous(), BF16))


def test_a_small_step_changes_few_weights():
    before = weights(500, 500)
    changed = cast(before + 1e-6 * before.flip(0).sign(), BF16) != cast(before, BF16)
    assert 0 < changed.float().mean() < 0.03


def test_the_offsets_that_stored_runs_depend_on_do_not_change():
    rounded = cast(1 + torch.arange(PERIOD + 9) / 2**23, BF16).view(torch.int16)
    assert hashlib.sha256(rounded.numpy().tobytes()).hexdigest()[:16] == "9a98e7022cd3b5d7"
