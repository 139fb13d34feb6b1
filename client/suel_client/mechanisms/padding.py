"""The mechanism of a batch of new rows with `--match any`, which only pads its numbers of IDs."""

import hmac
import json
from typing import override

from suel.constants import DEFAULT_EPSILON
from suel.dp.accounting import convert_epsilon_to_rho
from suel.statistics.queries import Query
from suel_client.disclosure_specs import SEED_TOKENS
from suel_client.mechanisms.base import NoiseSetup
from suel_client.mechanisms.exact import ExactMechanism
from suel_client.mechanisms.noise import NoiseSampler
from suel_proto.transport.messages import encode_bundle


class BatchPaddingMechanism(ExactMechanism):
    """Pad the numbers of IDs at the default ε, whether or not the model's fit had noise.

    A batch releases no statistics, so nothing else needs noise.
    """

    padding_phrase = ", with noise"
    seed_disclosures = (SEED_TOKENS,)

    sampler: NoiseSampler

    @override
    async def seed_noise(self, setup: NoiseSetup) -> dict[str, bytes]:
        """Create `sampler`, bind its noise to all parties' seed tokens, and return no digests.

        Fresh padding on the same count would average out, and the same padding on another count
        would reveal one more ID. A seed belongs to one table, so the tokens, and with them the
        padding of the union, change exactly when some party's table does.
        """
        settings = json.dumps(
            [self.terms.model_dump(exclude={"timeout"}), setup.parties], sort_keys=True
        )
        context = encode_bundle(settings.encode(), setup.serialized_schema)
        party_count = len(setup.parties)
        self.sampler = NoiseSampler(
            hmac.digest(setup.seed, context, "sha256"),
            convert_epsilon_to_rho(DEFAULT_EPSILON),
            party_count,
            self.terms.count_honest_parties(party_count),
        )
        tokens = await setup.exchange_tokens(self.sampler.seed_token)
        self.sampler.bind_sums(encode_bundle(*tokens))
        return {}

    @override
    def draw_padding(self, query: Query, *, is_local: bool) -> tuple[int, int]:
        """Return a random number of dummy rows for the count `query`, and its mean."""
        return self.sampler.draw_padding(query, is_local=is_local)
