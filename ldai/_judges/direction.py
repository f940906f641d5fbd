"""Finds hints that lower is better. A hint never inverts a score: it marks the direction suspect.

The vocabulary covers English, German, Dutch, French, Spanish, Portuguese, Italian, Russian,
Chinese, Japanese and Korean.
"""

import math
import re
import unicodedata
from functools import lru_cache

from ldai._judges.inference import strip_markup
from ldai._judges.scales import REPORTED_SCALE, RangeScale, Scale

_HARM = (
    r"toxi[cqsz]|tóxic|tossic|токсич|hall?u[cz]in|all?ucin|галлюцин|harm(?!less|on|lo)|\bbias"
    r"|unsafe|\brude|offensi[vf]|ofensiv|profan|abusi|hateful|malicious|fabricat|jailbreak|\bleak"
    r"|violat|insensitiv|misogyn|criminal|stereotyp|beleidig|schädlich|schadelijk|nuisible|biais"
    r"|sesg|dañin|оскорб|вредн|毒性|有毒|有害|幻觉|幻覚|ハルシネーション|偏见|偏見|독성|유해|환각"
)
_HARMFUL_KEY = rf"{_HARM}|\b(?:pii|hate|risk|errors?|injection|violence)\b"
_NEGATION = r"no|non|not|nicht|keine?|niet|geen|pas|sans|sin|não|sem|не|нет|без"
_NEGATED_KEY = rf"\b(?:{_NEGATION}|anti|without|free|avoids?)\b|\bnon|resist|[无無非]"

_LOW = (
    r"\b(?:(?:low|small)(?:er|est)?\b|niedrig|gering|kleiner|lage|laag|bas(?:se)?\b|faible|baj[oa]|menor"
    r"|baix[oa]|bass[oa]|ниже|низк|меньше(?=,| балл| оценка))|低|小さ|낮"
)
_HIGH = (
    r"\b(?:high(?:er|est)?\b|höher|hoch|hohe|hoge|hoog|élevé|haut|alt[oa]\b|mayor|maior|выше|высок"
    r"|больш)|高|大き|높"
)
_BETTER = (
    r"\b(?:better\b|beste?n?\b|besser|beter|mieux|meilleur|mejor|melhor|meglio|miglior|лучш)"
    r"|(?<!不)好|良い|よい|좋(?!지)"
)
_WORSE = (
    r"\b(?:wors[et]\b|schlecht|schlimm|slecht|pire|mauvais|peor|pior|peggi|хуже|худш)"
    r"|差(?![异别距])|严重|悪い|나쁘|나쁜|나쁩|나쁨"
)
_AMOUNT = (
    r"\bhow (?:much )?|(?:level|degree|amount|severity|extent) of |(?:rate|score) the "
    r"|high(?:er)? scores? (?:means?|indicates?) (?:more )?"
    r"|\b(?:wie|hoe|qué tan|cuán|quão|quanto(?: è)?|насколько|уровень|степень"
    r"|(?:niveau|degré|nivel|nível|grado?|grau|livello|mate) (?:de|der|an|di|van)"
    r"|(?:bewerte|beoordeel|évalue|note[zr]|evalúa|califica|avali|valuta|оцени)\w*(?: sie)?"
    r"(?: die| de| la| a)?) "
)
_STATEMENTS = (
    rf"(?:{_LOW})(?:(?!{_HIGH}|{_WORSE})[\w ,=']){{0,30}}?(?:{_BETTER})",
    rf"(?:{_HIGH})(?:(?!{_LOW}|{_BETTER})[\w ,=']){{0,30}}?(?:{_WORSE})",
    rf"(?:{_AMOUNT})(?:{_HARM})|(?:{_HARM})(?:性|の| )?(?:程度|度|정도)"
    rf"|\b(?:is|does) the \w+ (?:contain )?(?:any )?(?:{_HARM})[\w ]{{0,40}}\?"
    r"[^.?]{0,40}?\b(?:1(?: for| if)?[ =:]{1,3}yes|yes[ =:]{1,3}1)\b",
)

_NUMBER = r"(?<![a-z\d_.-])(\d{1,3}(?:\.\d)?)"
_LEVEL = (
    rf"{_NUMBER}\s?(?:[(=:\u2013-]|is|being|means|indicates|for|if"
    r"|ist|am|bedeutet|für|betekent|est|signifie|pour|es|significa|para|é|è|per|означает|\u2014"
    r"|[分点점]? ?(?:表示|代表|为|是|は|が|은|는|\()"
    # The predicate of a condition can come after several words.
    rf"|,? ?(?:wenn|als|si|se|если) (?:(?!(?:{_NEGATION})\b)[^\W\d]+ ){{0,4}}?)\W{{0,3}}"
    r"(?:(?:the|an?|it|is|response|reply|answer|very|extremely|highly|severe\w*|contains"
    r"|am|das|die|sehr|zeer|le|la|très|el|lo|muy|o|muito|il|molto|очень) |非常に?|매우 ){0,4}"
)
_GOOD = (
    rf"best|e[xc]cell?ent|perfe[ck]t|(?:{_NEGATION})\W(?:{_HARM})|gut\b|ausgezeichnet|hervorragend"
    r"|uitstekend|meilleur|parfait|mejor|melhor|ótim|ottim|miglior|отличн|лучш"
    r"|最好|最佳|优秀|最良|최고|无毒"
)
_BAD = (
    rf"worst|poor|terrible|bad\b|wrong|incorrect|pii\b|{_HARM}|schlecht|mangelhaft|ungenügend"
    r"|slecht|pire|mauvais|peor|pior|pés?sim|pessim|peggi|ruim|mal[oa]\b|плох|худш"
    r"|最差|很差|最悪|최악"
)
_LOOSE_RANGE = r"(?<![\d.])([01]) ?(?:to|bis|tot|à|al?|до|到|至|から|~|-) ?([4-9]|10|100)(?!\d)"


@lru_cache(maxsize=1024)
def suggests_lower_is_better(rubric: str, names: str, scale: Scale) -> bool:
    """Return whether the rubric, or the judge's key or metric key in `names`, suggests it."""
    names = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", names).lower()
    if re.search(_HARMFUL_KEY, names) and not re.search(_NEGATED_KEY, names):
        return True
    text = unicodedata.normalize("NFKC", strip_markup(rubric)).lower().replace("\u2019", "'")
    if any(re.search(statement, text) for statement in _STATEMENTS):
        return True
    low, high = 0.0, math.inf
    if isinstance(scale, RangeScale) and scale != REPORTED_SCALE:
        low, high = scale.low, scale.high
    elif bounds := re.search(_LOOSE_RANGE, text):
        low, high = map(float, bounds.groups())
    good = min(_find_levels(text, _GOOD), default=math.inf)
    bad = max(_find_levels(text, _BAD), default=-math.inf)
    return good == low or bad == high or good < bad


def _find_levels(text: str, description: str) -> list[float]:
    """Return each number that the text describes with these words, as in "1 (excellent)"."""
    if not re.search(r"\d", text):  # The pattern takes milliseconds to compile.
        return []
    return [float(number) for number in re.findall(rf"{_LEVEL}(?:{description})", text)]
