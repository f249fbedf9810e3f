"""The one way in which a setting with no effect is refused, and the one list of built-ins."""

import pytest

from etude.config.catalog import METHODS, REWARDS
from etude.config.section import Section
from etude.config.unused import in_effect, refuse_unused
from etude.errors import InputError


class Lamp(Section):
    on: bool = True
    colours: list[str] = []

    def unused(self):
        return {} if self.on else {"colours": "the lamp is off"}


class Room(Section):
    power: bool = True
    lamp: Lamp = Lamp()
    lamps: int = 1

    def unused(self):
        return {} if self.power else {"lamp": "there is no power"}


def test_a_table_stands_for_its_keys_and_not_for_a_longer_name():
    assert [*in_effect(Room(power=False))] == [("power", False, True), ("lamps", 1, False)]


@pytest.mark.parametrize(
    ("power", "outside", "why"),
    [
        (True, {}, "the lamp is off"),
        (False, {}, "there is no power"),
        (False, {"room.lamp": "it is day"}, "it is day"),
    ],
)
def test_the_outermost_reason_is_given(power, outside, why):
    room = Room(power=power, lamp={"on": False, "colours": ["red"]})
    with pytest.raises(InputError, match=rf"^room\.lamp\.\w+ would have no effect: {why}\. Remove"):
        list(in_effect(room, "room.", outside))


def test_only_a_typed_key_is_refused_where_the_rest_are_a_runs():
    room = Room(lamp={"on": False, "colours": ["red"]})
    refuse_unused(room, typed=["lamp.on", "lamps"])
    with pytest.raises(InputError, match=r"lamp\.colours"):
        refuse_unused(room, typed=["lamp.colours"])


@pytest.mark.parametrize("built_in", [*METHODS.values(), *REWARDS.values()], ids=lambda b: b.place)
def test_the_table_checked_before_torch_loads_is_the_one_that_is_used(built_in):
    assert built_in.options() is built_in.load().Settings
