"""Other tools' templates. Adding a format takes a module and a line in this table."""

from gpuiris.formats.tools import hdbif, masek, open_iris, osiris, thesis, usit
from gpuiris.formats.tools.base import Format

FORMATS: dict[str, Format] = {
    "open-iris": open_iris.JSON,
    "jsonl": open_iris.JSON_LINES,
    "iris-mpc": open_iris.JSON_LINES,
    "usit": usit.FORMAT,
    "masek": masek.FORMAT,
    "osiris": osiris.FORMAT,
    "hdbif": hdbif.FORMAT,
    "thesis": thesis.FORMAT,
}
