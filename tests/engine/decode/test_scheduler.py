"""The scheduler's decisions, which need no model."""

from etude.engine.attention.kv_cache import KVCache
from etude.engine.decode.params import SamplingParams, StopCriteria
from etude.engine.decode.request import Request
from etude.engine.decode.scheduler import Scheduler
from etude.engine.decode.slots import SlotManager
from etude.episode import Episode, Task

STOP, WORD = 0, 7


def scheduler_of(slots, token_budget=100):
    return Scheduler(SlotManager(KVCache(), 10_000, slots, 0), token_budget, pads=False)


def group(size):
    task = Task("", prompt_ids=(1, 2, 3))
    return [Episode(task, n) for n in range(size)]


def requests(episodes):
    return [Request(episode, SamplingParams(8), StopCriteria([STOP])) for episode in episodes]


def step(scheduler, *tokens):
    """Give the running sequences these tokens. Returns the schedule, and who ran in each slot."""
    schedule = scheduler.schedule()
    assert [sequence.slot for sequence in schedule.running] == [*range(len(tokens))]
    scheduler.update([[token, -1.0, 1.0] for token in tokens])
    return schedule, [sequence.request.episode.sample for sequence in schedule.running]


def test_a_waiting_request_takes_a_released_slot_and_the_prefix_that_is_cached():
    scheduler, episodes = scheduler_of(2), group(3)
    scheduler.add(requests(episodes))
    schedule, samples = step(scheduler, STOP, WORD)
    assert (schedule.prefixes, samples, len(scheduler.waiting)) == ({(1, 2): 0}, [0, 1], 1)
    scheduler.release(episodes[0])
    schedule, samples = step(scheduler, WORD, WORD)
    assert (schedule.prefixes, samples, len(schedule.starting)) == ({}, [2, 1], 1)


def test_a_paused_sequence_is_prefilled_only_with_what_it_has_been_told_since():
    scheduler, episodes = scheduler_of(2, token_budget=5), group(2)
    scheduler.add(requests(episodes))
    step(scheduler, STOP, STOP)
    for episode in episodes:
        episode.append([4, 5, 6], trainable=False)
    scheduler.add(requests(episodes))
    schedule, _ = step(scheduler, WORD, WORD)
    chunks = [
        [(span, sequence.cached[1:4]) for sequence, span in batch] for batch in schedule.chunks
    ]
    assert chunks == [[(range(1, 4), [STOP, 4, 5])]] * 2
    assert (schedule.prefixes, schedule.starting) == ({}, [])


def test_a_paused_sequence_is_preempted_only_when_nothing_else_could_run():
    scheduler = scheduler_of(2)
    scheduler.add(requests(group(3)))
    step(scheduler, STOP, WORD)
    assert step(scheduler, STOP)[1] == [1]
    assert step(scheduler, WORD)[1] == [2]
