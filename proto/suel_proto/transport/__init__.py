"""Message framing, flow control, and the encoding and validation of payloads."""
