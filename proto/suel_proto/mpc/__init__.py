"""Secure multi-party computation: secret sharing, arithmetic on shares, and noise sampling.

Throughout, t is the collusion threshold. The 2t + 1 parties that hold shares are the holders, and
they are assigned the evaluation points 1 … 2t + 1. A party that shares an input is a dealer.
"""
