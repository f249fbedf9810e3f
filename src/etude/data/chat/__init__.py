"""From tasks to a model's token ids and back: templates, end tokens and thinking."""
