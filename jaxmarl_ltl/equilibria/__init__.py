"""Deviations, NashConv, cross-play and AlphaRank."""
