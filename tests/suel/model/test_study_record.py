"""The study record in model.json."""

import pickle

import suel
from suel.model.study import HeldBackByPeer, StudyRecord

RECORD = StudyRecord(
    name="pilot",
    participants=["east", "north"],
    terms={},
    disclosed=[],
    held_back={"own": "too few rows", "other": HeldBackByPeer("east")},
)


def test_held_back_values_are_stored_as_text_and_keep_their_type(tmp_path):
    model = suel.fit(suel.datasets.make_scores().scores).with_study(RECORD)
    assert '"held_back": {"own": "too few rows", "other": "by east"}' in model.to_json()
    model.save(tmp_path / "model.json")
    for record in (suel.load(tmp_path / "model.json").study, pickle.loads(pickle.dumps(RECORD))):
        assert record.held_back == {"own": "too few rows", "other": "by east"}
        assert record.held_back_reasons == {"own": "too few rows"}
        assert record.format_warnings() == [
            "The predictor own was held back because too few rows.",
            "The predictor other was held back by east.",
        ]
