"""The cascade beside FAISS alone, on the real sets of `bench.search` and with longer batches."""

from bench.harness import real_data
from bench.search import measure, real_set

COMMAND_SECONDS = 25


def main() -> None:
    record, paths, splice = real_data(__doc__, "cascade.json")
    for path in paths:
        measure(record, path.stem, *real_set(path, splice), [("cascade", {})], COMMAND_SECONDS)


if __name__ == "__main__":
    main()
