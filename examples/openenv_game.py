"""The echo server that `openenv init` writes. Needs `pip install openenv`.

OPENENV_URL=http://localhost:8000 etude train method=grpo env.gym=examples/openenv_game.py:Game …
"""

import os

from openenv import GenericEnvClient


class Game:
    def __init__(self):
        self.server = GenericEnvClient(base_url=os.environ["OPENENV_URL"]).sync()

    def reset(self, seed):
        return self.server.reset(seed=seed).observation["echoed_message"]

    def step(self, text):
        result = self.server.step({"message": text})
        return result.observation["echoed_message"], result.reward, result.done, False, {}

    def close(self):
        self.server.close()
