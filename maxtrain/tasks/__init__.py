"""Scores a language model on the tasks of lm-evaluation-harness, which the `eval` extra installs."""
