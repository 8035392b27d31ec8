"""The README and the manual, as the tests read them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md")))
}
_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def prose(text):
    return _BLOCK.sub("", text)


def blocks(text, language):
    return [code for named, code in _BLOCK.findall(text) if named == language]


def commands(text):
    """Each with the lines that it is shown to print. A loop is one command."""
    for code in blocks(text, "sh"):
        code = re.sub(r" *\\\n *", " ", re.sub(r" +# .*", "", code))
        for command in re.findall(r"^for .*?^done$|^[^\n]+", code, re.DOTALL | re.MULTILINE):
            yield command, []
    for code in blocks(text, "console"):
        command, *output = code.splitlines()
        yield command.removeprefix("$ "), [line for line in output if line != "…"]
