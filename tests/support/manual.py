"""The code blocks of the manual, for the tests that run them."""

import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def blocks(page, *languages):
    """`(language, text)` for each block of a page, such as "docs/team.md"; by default for all."""
    found = re.findall(r"^```(\w*)\n(.*?)^```", (CHECKOUT / page).read_text("utf-8"), re.S | re.M)
    return [block for block in found if not languages or block[0] in languages]
