"""The GRPO family. A preset only sets defaults in `[grpo]`, and each switch stands alone."""

from etude.methods.grpo import GRPO


class DrGRPO(GRPO, fully_declared=True):
    """arXiv 2503.20783."""

    preset = {"normalize_std": False, "average": "constant"}


class DAPO(GRPO, fully_declared=True):
    """arXiv 2503.14476."""

    preset = {"average": "token", "clip_high": 0.28, "resample": 10, "overlong_fraction": 0.2}


class RLOO(GRPO, fully_declared=True):
    """arXiv 2402.14740."""

    preset = {
        "normalize_std": False,
        "leave_one_out": True,
        "ratio": "sequence",
        "kl_reward_coef": 0.05,
    }


class GSPO(GRPO, fully_declared=True):
    """arXiv 2507.18071."""

    preset = {"ratio": "sequence_mean", "clip_low": 3e-4, "clip_high": 4e-4}


class CISPO(GRPO, fully_declared=True):
    """arXiv 2506.13585."""

    preset = {"average": "token", "loss": "cispo"}
