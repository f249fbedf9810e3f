"""What commands settle before any weights load: the method and its settings, model and rows."""
