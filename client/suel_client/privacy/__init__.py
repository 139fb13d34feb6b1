"""Control what leaves a site: the declared disclosures, the egress guard and the aggregator."""
