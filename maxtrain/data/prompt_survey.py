"""Counts and names the prompts that are too long for a run, before it starts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from maxtrain.data.formats import encode_record
from maxtrain.data.prompts import PromptFormat
from maxtrain.data.sources import Source
from maxtrain.data.survey import records_to_check
from maxtrain.errors import DataError

_MOST_NAMED = 3


@dataclasses.dataclass
class PromptSurvey:
    limit: int
    checked: int = 0
    too_long: int = 0
    is_whole: bool = True
    named: list[str] = dataclasses.field(default_factory=list)  # The first that are too long.

    def describe(self) -> str:
        which = f"{self.checked:,}" if self.is_whole else f"a sample of {self.checked:,}"
        counts = (
            f"Of {which} prompts, {self.too_long:,} are left out "
            f"as longer than max_prefill_predict_length={self.limit}"
        )
        return f"{counts}, such as {'; '.join(self.named)}." if self.named else f"{counts}."

    def results(self) -> dict[str, Any]:
        return {
            "records_checked": self.checked,
            "records_too_long": self.too_long,
            "all_records_checked": self.is_whole,
        }


def survey_prompts(sources: Sequence[Source], format: PromptFormat) -> PromptSurvey:
    """`format` has its tokenizer. Raises `DataError` at a malformed record, or if all are too long."""
    survey = PromptSurvey(format.longest)
    unlimited = format.without_limit()
    for source in sources:
        records, is_whole = records_to_check(source, share=1 / len(sources))
        survey.is_whole &= is_whole
        lengths = []
        for shard, record in records:
            encoded = source.apply(lambda columns: encode_record(unlimited, columns), shard, record)
            if encoded is None:  # by a subclass's own rule
                continue
            lengths.append(len(encoded["prompt"].ids))
            if lengths[-1] > survey.limit and len(survey.named) < _MOST_NAMED:
                survey.named.append(f"{shard.locate(record.offset)} ({lengths[-1]:,} tokens)")
        if lengths and min(lengths) > survey.limit:
            raise DataError(
                f"All {len(lengths):,} prompts checked in {source.name} are longer than "
                f"max_prefill_predict_length={survey.limit}: they have from {min(lengths):,} to "
                f"{max(lengths):,} tokens. Raise that key, and max_target_length with it."
            )
        survey.checked += len(lengths)
        survey.too_long += sum(length > survey.limit for length in lengths)
    return survey
