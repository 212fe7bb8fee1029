"""The quick part of `bench.search`: the three usual methods beside FAISS, on the real sets."""

from bench.harness import real_data
from bench.search import measure, real_set


def main() -> None:
    record, paths, splice = real_data(__doc__, "cascade.json")
    for path in paths:
        measure(record, path.stem, *real_set(path, splice), [("cascade", {}), ("bloom", {})])


if __name__ == "__main__":
    main()
