"""Extracts the Python examples from the manual."""

import re

PYTHON_EXAMPLE = re.compile(r"^```python\n(?!>>>)(.*?)^```", re.S | re.M)


def read_examples(page):
    """Returns the Python code blocks of the Markdown file `page` as one script, without its doctests."""
    return "\n".join(PYTHON_EXAMPLE.findall(page.read_text()))
