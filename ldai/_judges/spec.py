"""The definition of a judge, to which a flag, a `Rubric` and a suite's entry all convert."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple, TypedDict

from ldai._configs.config import AIJudgeConfig
from ldai._evaluation.results import parse_score
from ldai._judges.scales import UNIT_SCALE, Scale, ScaleSpec, parse_scale
from ldai.models import DEFAULT_THRESHOLD, Direction, JudgeOverride
lazy from ldai._judges.direction import suggests_lower_is_better
lazy from ldai._judges.inference import infer_scale

type MediaMode = Literal["send", "omit"]


class JudgeOptions(TypedDict, total=False):
    """The options of a judge. `None` leaves one to the flag's `model.custom`.

    Attributes:
        scale: A range such as `[1, 5]` or `[1, 5, 0.5]`, or labels such as `{"yes": 1, "no": 0}`.
            If it is not declared, it is the range that the rubric states, or else 0 to 1.
        lower_is_better: Inverts thresholds and comparisons, but not the score.
        threshold: The score that passes. Default: 0.5.
        media: `"omit"` replaces images and PDFs with placeholders. Default: `"send"`.
    """

    scale: ScaleSpec | None
    lower_is_better: bool | None
    threshold: float | None
    media: MediaMode | None


class ResolvedJudgeOptions(NamedTuple):
    """The effective options of a judge. `error` is set if the flag's are invalid."""

    scale: Scale
    threshold: float
    media: MediaMode
    lower_is_better: bool
    direction: Direction
    error: str | None


@dataclass(slots=True)
class JudgeSpec:
    """A judge config, and the options that take precedence over it. See `JudgeOptions`."""

    config: AIJudgeConfig
    sampling_rate: float = 1.0
    _: KW_ONLY
    override: JudgeOverride | None = None
    scale: ScaleSpec | None = None
    lower_is_better: bool | None = None
    threshold: float | None = None
    media: MediaMode | None = None

    def get_option(self, name: str) -> Any:
        """Return an option as it is declared here or in the flag, or else `None`."""
        value = getattr(self, name)
        return self.config.custom.get(name) if value is None else value

    def resolve(self, *, infers_scale: bool = True) -> ResolvedJudgeOptions:
        """Return each option from this spec, or else the flag, or else the rubric or the default.

        Raises:
            ValueError: An option of this spec is invalid. One of the flag's sets `error` instead.
        """
        config, custom, error = self.config, self.config.custom, None
        try:
            scale, threshold, media = parse_options(
                custom.get("scale") if self.scale is None else self.scale,
                custom.get("threshold") if self.threshold is None else self.threshold,
                custom.get("media") if self.media is None else self.media,
            )
            scale = scale or (infer_scale(config.rubric_source) if infers_scale else UNIT_SCALE)
        except ValueError as invalid:
            parse_options(self.scale, self.threshold, self.media)
            error = f"the judge {config.key!r} cannot score: {invalid}"
            scale, threshold, media = UNIT_SCALE, DEFAULT_THRESHOLD, "send"
        direction: Direction = "declared"
        lower = self.lower_is_better
        if (lower := config.declared_lower_is_better if lower is None else lower) is None:
            names = f"{config.key} {config.evaluation_metric_key}"
            is_suspect = suggests_lower_is_better(config.rubric_source, names, scale)
            direction = "suspect" if is_suspect else "assumed"
        return ResolvedJudgeOptions(scale, threshold, media, bool(lower), direction, error)


def parse_options(
    scale: object, threshold: object, media: Any
) -> tuple[Scale | None, float, MediaMode]:
    """Return the scale, if there is one, and the threshold and media mode or their defaults.

    Raises:
        ValueError: A value is neither `None` nor valid.
    """
    if media not in (None, "send", "omit"):
        raise ValueError(f'media must be "send" or "omit", got {media!r:.80}')
    return (
        None if scale is None else parse_scale(scale),
        DEFAULT_THRESHOLD if threshold is None else parse_score(threshold, "threshold"),
        media or "send",
    )
