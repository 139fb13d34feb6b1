"""Coverage-guided fuzzing of every decoder. It needs `pip install atheris`.

python tests/fuzz.py CORPUS_DIRECTORY -max_total_time=600
"""

import logging
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["suel", "suel_proto", "suel_client", "suel_server"]):
    from support.decoders import DECODERS, run_decoder

DECODER_NAMES = list(DECODERS)


def fuzz_one_input(data):
    """Pass `data[1:]` to the decoder that the first byte selects."""
    if data:
        run_decoder(DECODER_NAMES[data[0] % len(DECODER_NAMES)], data[1:])


if __name__ == "__main__":
    logging.disable()
    corpus_directory = Path(sys.argv[1])
    corpus_directory.mkdir(exist_ok=True)
    for index, (name, (_, valid_input)) in enumerate(DECODERS.items()):
        (corpus_directory / name).write_bytes(bytes([index]) + valid_input)
    atheris.Setup(sys.argv, fuzz_one_input)
    atheris.Fuzz()
