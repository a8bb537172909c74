"""What a run minimises: one file for each objective, and the losses that they share."""

from maxtrain.objectives.heads import cross_entropy, divergence, token_log_probs
from maxtrain.objectives.next_token import NextToken

__all__ = ["NextToken", "cross_entropy", "divergence", "token_log_probs"]
