"""Checks that are specific to this shop."""

import re

from ldai import Sample


def names_the_order(sample: Sample) -> bool:
    """Does the reply repeat every order number in the customer's question?"""
    question = sample.messages[0].text
    return set(re.findall(r"\d+", question)) <= set(re.findall(r"\d+", sample.output))
