"""Rewrite the tables of keys in docs/deepmd-input.md from the schema that checks an input.

Run ``python -m tools.write_input_page``. A table follows each ``<!--NAME-->`` and a blank line.
NAME is ``without_effect``, ``unsupported``, or a section's class, less any other after a dash.
"""

import json
import re
from pathlib import Path

import jaxops.deepmd._config  # noqa: F401  (It defines the sections.)
from jaxops.deepmd._models.schema import REQUIRED, Section

PAGE = Path(__file__).parents[1] / "docs/deepmd-input.md"
SECTIONS = {section.__name__: section for section in Section.known}


def quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def key_table(name, *listed_elsewhere):
    """A section's keys, without those that it shares with the others that are named."""
    known = [field for other in listed_elsewhere for field in SECTIONS[other].fields().values()]
    rows = []
    for key, field in SECTIONS[name].fields().items():
        if field not in known:
            meaning, aliases, shown = (field.metadata[x] for x in ("meaning", "aliases", "shown"))
            default = shown or ("required" if field.default is REQUIRED else "")
            others = f" ({quoted(aliases)})" if aliases else ""
            row = [f"`{key}`{others}", default or json.dumps(field.default), meaning]
            if not meaning:  # The row above explains it.
                row = [", ".join(filter(None, cell)) for cell in zip(rows.pop(), row, strict=True)]
            rows.append(row)
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return ["| Key | Default | Meaning |", "|---|---|---|", *lines]


def list_table(attribute):
    paths = {
        x.path or "top level": getattr(x, attribute) for x in Section.known if attribute in vars(x)
    }
    return [f"- {path}: {quoted(names)}" for path, names in paths.items()]


def updated(page):
    def table(match):
        names = match[1].split("-")
        rows = key_table(*names) if names[0] in SECTIONS else list_table(*names)
        return "\n".join([f"<!--{match[1]}-->", "", *rows, ""])

    return re.sub(r"<!--([\w-]+)-->\n\n(?:.+\n)*", table, page)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
