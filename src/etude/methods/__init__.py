"""The methods. Each credits episodes and names its loss; the trainer does the rest."""
