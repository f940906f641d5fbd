"""Extracts the sentences of a response that make a factual claim."""

import re

from ldai.providers.local._text import extract_terms, split_sentences

_MAX_WORDS = 70
_CITATION = re.compile(r" ?\[\^?\d{1,3}(?:, ?\d{1,3})*\]")
# A short Markdown heading, or the header row of a table.
_TITLE = re.compile(r"^#+(?: [^\s\d]+){1,3}\r?$|^\|.*\n\|[-:| ]+\r?$", re.MULTILINE)
_CLAUSE_BREAK = re.compile(
    r";|\b(?:but|while|although|though|however|whereas|yet)\b"
    r"|,\s+(?=(?:and|it|they|the|there|with)\b)|\band (?=(?:is|has|it|does|there)\b)",
    re.IGNORECASE,
)

# Whole phrases, because a sentence that only starts politely can still state a fact.
_POLITE_PHRASE = re.compile(
    r"""
    \b(?: sure(?:\ thing)? | certainly | of\ course | okay | ok | hello | hi(?:\ there)?
    | thanks?(?:\ you)?(?:\ for\ (?:asking|reaching\ out|your\ \w+))?
    | (?:great|good)\ question | good\ luck | have\ a\ \w+\ day | you're\ welcome
    | (?:sorry|apologi[sz]e)(?:\ to\ hear|\ for\ (?:the|any)\ \w+)? | unfortunately
    | i\ (?:\w+\ )?understand | your\ (?:concern|frustration)s? | frustrating
    | hope\ (?:this|that|it)\ helps
    | (?:happy|glad)\ to\ (?:help|assist) | please | let\ me\ know
    | (?:feel\ free|don't\ hesitate)\ to\ (?:ask|reach\ out)
    | if\ you\ (?:have|need)(?:\ (?:any|more|other|further|additional))*
      \ (?:questions|help|assistance)
    | (?:if\ you\ need\ )?anything\ else | i'(?:m|d|ll)
    )\b
    """,
    re.IGNORECASE | re.VERBOSE,
)
# A statement that the writer, or the source, has no information on a topic.
_REFUSAL = re.compile(
    r"""
    (?: (?:i'm\ |i\ am\ )?(?:sorry|afraid) | i\ apologi[sz]e | unfortunately | however | but
      | therefore | note(?:\ that)? | based\ on\ (?:\w+\ ){1,3}\w+, | [,:\ ] ){0,8}
    (?: (?:i\ (?:do\ not|don't|cannot|can't|could\ not|couldn't)
          | (?:(?:i\ am|i'm|i\ was)\ )?(?:unable|not\ able)\ to)
        \ (?:know|find|answer|say|tell|determine|have\ (?:\w+\ )?information)
      | (?:the|these|this)\ (?:\w+\ )?
        (?:passage|document|documentation|source|context|text|article|information)s?
        \ (?:provided\ )?(?:do|does)(?:\ not|n't)
        \ (?:say|state|mention|specify|provide|contain|include|cover)
    )\b
    """,
    re.IGNORECASE | re.VERBOSE,
)
_FOLLOWING_CLAUSE = re.compile(r"[,;:\u2014]|\b(?:but|because|so|although|though)\b", re.IGNORECASE)
_PLAIN_QUESTION = re.compile(
    r"(?!(?:did|do) you know)"
    r"(?:what|which|who|when|where|why|how|do|does|did|is|are|can|could|would|will|shall|should"
    r"|may|have)\b[^,;:]*\?",
    re.IGNORECASE,
)


def extract_claims(response: str) -> list[str]:
    """Return each unique sentence but titles, polite phrases, refusals and follow-up questions."""
    body = _TITLE.sub("", response).strip() or response
    all_sentences = dict.fromkeys(split_sentences(_CITATION.sub("", body), _MAX_WORDS))
    sentences = [
        sentence for sentence in all_sentences if _has_content(sentence.replace("\u2019", "'"))
    ]
    statements = [sentence for sentence in sentences if not _PLAIN_QUESTION.fullmatch(sentence)]
    # Human labels count a response of only questions as ungrounded, so those are checked too.
    only_questions = len(sentences) == len(all_sentences) and not statements
    return sentences if only_questions else statements


def split_clauses(claim: str) -> list[str]:
    """Split a claim where the scope of a negation typically ends."""
    return _CLAUSE_BREAK.split(claim)


def _has_content(sentence: str) -> bool:
    refusal = _REFUSAL.match(sentence)
    if refusal and not _FOLLOWING_CLAUSE.search(sentence, refusal.end()):
        return False
    remainder, match_count = _POLITE_PHRASE.subn("", sentence)
    return not match_count or bool(extract_terms(remainder))
