"""A placeholder for the search that retrieves a question's documents."""

NOTES = (
    "Returns are free for 30 days.",
    "The shop opens at 9:00 on weekdays.",
    "Delivery takes two working days.",
)


def search(question):
    words = set(question.lower().strip("?").split())
    return sorted(NOTES, key=lambda note: -len(words & set(note.lower().split())))[:2]
