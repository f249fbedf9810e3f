"""A TextArena game for one player. Needs `pip install textarena`.

etude train method=grpo env.gym=examples/textarena_game.py:Game …
"""

import textarena


class Game:
    def reset(self, seed):
        self.game = textarena.make("GuessTheNumber-v0-raw")  # raw: only what is new each turn
        self.game.reset(num_players=1, seed=seed)
        return self.news()

    def step(self, text):
        over, _ = self.game.step(text)
        return self.news(), self.game.close()[0][0] if over else 0, over, False, {}

    def news(self):
        _, messages = self.game.get_observation()
        return "\n".join(text for sender, text, _ in messages if sender == textarena.GAME_ID)
