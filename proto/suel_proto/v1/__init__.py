"""Version 1 of the messages, generated from the .proto files by `make proto`."""
