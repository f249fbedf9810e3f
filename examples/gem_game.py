"""A GEM game, which already has Gymnasium's methods. Needs `pip install gem-llm`.

etude train method=grpo env.gym=examples/gem_game.py:game …
"""

import gem


def game():
    return gem.make("game:GuessTheNumber-v0-easy")
