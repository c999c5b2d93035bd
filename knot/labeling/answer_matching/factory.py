"""Create the answer matcher that a config names."""

from knot.config import CommandConfig, HubModelConfig
from knot.labeling.answer_matching.matcher import JUDGE_TOKENS, AnswerMatcher
from knot.teachers.factory import create_local_teacher


def create_answer_matcher(
    config: CommandConfig, judge: HubModelConfig, entailment: str | None
) -> AnswerMatcher:
    """Return the matcher of a command.

    Args:
        config: The command's config, for the device, the cache directory and the answer style.
        judge: The judge model; none is used if `judge.model` is unset.
        entailment: The name of the NLI model, or None for no model.
    """
    return AnswerMatcher(
        create_local_teacher(config, judge, max_new_tokens=JUDGE_TOKENS) if judge.model else None,
        entailment,
        device=config.device,
        cache_dir=config.cache,
        style=config.teacher.style,
    )
