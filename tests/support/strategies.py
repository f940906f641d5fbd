from hypothesis import strategies as st

_NAMES = st.sampled_from(
    ["name", "key", "role", "content", "enabled", "judges", "parameters", "type", "text", "score"]
)

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=12) | _NAMES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(_NAMES | st.text(max_size=4), inner, max_size=4)
    ),
    max_leaves=10,
)


def chunks(*fragments):
    """Text glued together from the fragments that a parser cares about."""
    return st.lists(st.sampled_from(fragments) | st.text(max_size=3), max_size=25).map("".join)


@st.composite
def corrupted(draw, value):
    """A JSON value with one part, at any depth, removed or replaced."""
    if not isinstance(value, (dict, list)) or not value or draw(st.integers(0, 5)) == 0:
        return draw(json_values)
    copy = value.copy()
    location = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 5)) == 0:
        del copy[location]
    else:
        copy[location] = draw(corrupted(value[location]))
    return copy
