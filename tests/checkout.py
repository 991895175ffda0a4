"""Where the files beside the package are."""

from pathlib import Path

ROOT = Path(__file__).parent.parent


def titled_block(page, title):
    """The text of the code block with this title, on a page of the manual."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    return text.split(f' title="{title}"\n')[1].split("```")[0]
