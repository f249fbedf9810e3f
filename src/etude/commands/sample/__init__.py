"""`etude sample`: write a model's or a chat endpoint's replies as SFT data."""
