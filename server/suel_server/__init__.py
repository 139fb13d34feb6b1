"""The coordinator: it relays encrypted frames, fits the model, stores it and broadcasts it."""
