"""Other tools' templates. Adding a format takes a module and a line in this table."""

from gpuiris.formats.tools import hdbif, masek, open_iris, osiris, thesis, usit
from gpuiris.formats.tools.base import Format

# Without --format, a file is of the first of these whose ending it has.
FORMATS: dict[str, Format] = {
    "open-iris": open_iris.JSON,
    "iris-mpc": open_iris.IRIS_MPC,
    "jsonl": open_iris.JSON_LINES,
    "usit": usit.FORMAT,
    "masek": masek.FORMAT,
    "osiris": osiris.FORMAT,
    "hdbif": hdbif.FORMAT,
    "thesis": thesis.FORMAT,
}
