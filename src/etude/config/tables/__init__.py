"""The settings of training and sampling. A method's or a reward's own sit beside it.

They are all here, not beside the engine, so that a mistyped key is refused before torch loads.

The string under a setting is its entry in the manual, which scripts/settings-page writes. If it
ends in "Default: ….", that stands for the default.
"""
