"""The chapter's wavelet tree and the three indexes that it is compared with."""

import math

import numpy as np
import pytest
import pywt
from helpers import contents, part, people, tables

import gpuiris
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Geometry, Templates
from gpuiris.gallery.store import Store
from gpuiris.methods import METHODS, beacon, bwt, kmeans, shortlist, wavelet

NAMES = ["beacon", "wavelet", "kmeans", "bwt"]


def templates(count, **options):
    arrays = people(count, **options)
    return Templates.pack(arrays["codes"], arrays["masks"])


@pytest.mark.parametrize("shape", [(20, 512), (1, 9), (3, 1), (70, 45)])
@pytest.mark.parametrize("name", NAMES)
def test_the_widest_parameter_is_exhaustive_search(name, shape, here, small_segments):
    arrays = people(257, rows=shape[0], columns=shape[1], hard=True, duplicates=0.2)
    arrays["codes"][100:170], arrays["masks"][100:170] = arrays["codes"][0], arrays["masks"][0]
    gpuiris.enroll("g", arrays, skip_bad=True)
    gpuiris.remove("g", arrays["ids"][101])
    widest = {"method": name, "options": {METHODS[name].parameter: METHODS[name].widest}}
    for folder, settings in (("exact", {}), ("widest", widest)):
        gpuiris.dedup("g", folder, threshold=0.44, **settings)
        gpuiris.identify(
            "g",
            part(arrays, slice(9)),
            output=f"{folder}/top.csv",
            top=4,
            threshold=0.3,
            skip_bad=True,
            **settings,
        )
    assert tables("widest") == tables("exact") and len(tables("exact")["pairs"]) > 2000
    assert (here / "widest/top.csv").read_bytes() == (here / "exact/top.csv").read_bytes()


@pytest.mark.parametrize(
    ("name", "parameters", "gamma"),
    [
        ("beacon", [6, 2, 1], 0.96),
        ("wavelet", [0.9, 1.2, 1.35], 0.91),
        ("kmeans", [0.05, 0.2, 0.6], 0.76),
        ("bwt", [0.1, 0.4, 0.8], 0.55),
    ],
)
@pytest.mark.usefixtures("short_timings")
def test_the_parameter_trades_hits_for_penetration_on_rotated_and_masked_eyes(
    name, parameters, gamma
):
    arrays = people(1600, captures=2, duplicates=0, rows=20, columns=512, rotation=8)
    sweep = {METHODS[name].parameter: parameters}
    results = gpuiris.evaluate(arrays, method=name, sweep=sweep, splits=1)["methods"][1:]
    for rate in ("hit_rate", "penetration_rate"):
        values = [result[rate] for result in results]
        assert values == sorted(values) and values[0] < values[-1]
    assert max(result["gamma"] for result in results) > gamma


def test_builds_are_repeatable_and_run_under_dask(here, small_segments):
    pytest.importorskip("distributed")
    gpuiris.enroll("g", people(600, duplicates=0.2))
    for name in NAMES:
        gpuiris.dedup("g", f"{name}-workers", method=name, workers=2)
        built = {path: data for path, data in contents("g/index").items() if name in path.name}
        gpuiris.index("g", name)
        assert len(built) == 3 and built.items() <= contents("g/index").items()
        assert len(gpuiris.dedup("g", name, method=name).pairs) > 50
        assert tables(name) == tables(f"{name}-workers")


def test_prefixes_of_the_coefficients_are_the_thresholded_reconstructions():
    signals, rebuilt = shortlist.signs(templates(2, rows=16, columns=256)).astype(float), []
    sizes = wavelet.levels(Geometry(16, 256))
    assert sizes == [16 << level for level in range(8)]
    for signal in signals:
        mean, *details = pywt.wavedec(signal, "haar", level=8)
        finest = details[-1].ravel()
        sigma = math.sqrt(((finest - finest.mean()) ** 2).sum() / (4096 / 2 - 1))
        kept = [d * (np.abs(d) >= math.sqrt(2 * math.log(12)) * sigma) for d in details]
        assert any(
            (thresholded != d).any() and thresholded.any()
            for thresholded, d in zip(kept, details, strict=True)
        )
        rebuilt.append(
            [
                pywt.waverec([mean, *kept[:level], *(0 * d for d in kept[level:])], "haar")
                for level in range(8)
            ]
        )
    found = wavelet.coefficients(signals)
    apart = [np.linalg.norm(found[0, :size] - found[1, :size]) for size in sizes]
    assert apart == pytest.approx(
        [np.linalg.norm(a - b) for a, b in zip(*rebuilt, strict=True)], rel=1e-5
    )


def test_the_number_of_branches():
    random = np.random.default_rng(0)
    # Means of 1 and 11: the squares add up to 100 between the clusters, and to 4 within them.
    points = np.array([[0.0], [2.0], [10.0], [12.0]])
    assert wavelet.f_statistic(points, np.array([0, 0, 1, 1])) == (100 / 1) / (4 / 2)
    values = random.random(5)
    for point, curvature in enumerate(wavelet.curvatures(values), 1):
        (a3, a2, _), (b3, b2, _) = (
            np.polyfit([-1, 0, 1], axis[point - 1 : point + 2], 2)
            for axis in (np.arange(5), values)
        )
        assert curvature == pytest.approx(2 * (a2 * b3 - a3 * b2) / (a2**2 + b2**2) ** 1.5)
    for count in (3, 4, 5):
        blobs = 30 * np.eye(8)[np.arange(240) % count] + random.normal(size=(240, 8))
        assert wavelet.branches(blobs) in (count, count + 1)


def test_retrieval_is_equations_11_to_13():
    gallery, probes = templates(500, rows=4, columns=64), templates(6, rows=4, columns=64, visit=1)
    method, sizes = wavelet.Wavelet(0.9, 0.15), wavelet.levels(Geometry(4, 64))
    tree, points = method.build(gallery, None), wavelet.features(gallery) / 1024
    weight = [(1 + math.erf(0.15 * (level - 7))) / 2 for level in range(7, 0, -1)]

    def retrieve(query, node, residual):
        depth, first_child, last_child, first, last = tree["nodes"][node]
        members = tree["rows"][first:last]
        if node:
            size = sizes[depth]
            centroid = tree["centroids"][node, :size] / 1024
            assert centroid == pytest.approx(points[members, :size].mean(axis=0), abs=1e-3)
            radius = np.linalg.norm(points[members, :size] - centroid, axis=1).max()
            residual -= weight[depth] * max(0, np.linalg.norm(query[:size] - centroid) - radius)
        if residual <= 0:
            return set()
        if first_child == last_child:
            return {
                row
                for row in members
                if residual - weight[-1] * np.linalg.norm(query - points[row]) > 0
            }
        return set().union(
            *(retrieve(query, child, residual) for child in range(first_child, last_child))
        )

    listed, _ = method.shortlist(probes, Scoring(Geometry(4, 64), 1), Store(tree))
    rotated = np.stack(
        [wavelet.features(probes.rotated(shift)) / 1024 for shift in (-1, 0, 1)], axis=1
    )
    expected = [
        set().union(*(retrieve(query, 0, 0.9 * weight[-1]) for query in queries))
        for queries in rotated
    ]
    assert [set(np.flatnonzero(row)) for row in listed] == expected and 0 < listed.mean() < 0.5
    assert tree["nodes"][:, 0].max() >= 1


def test_collisions_are_counted_for_each_shift():
    gallery, probes = templates(80), templates(10, visit=1)
    gallery.masks[:], probes.masks[:] = 255, 255
    method = beacon.Beacon(collisions=4, keys=40, bits=6, step=1)
    index = method.build(gallery, None)
    rows, columns = index["positions"]
    assert (np.diff(columns, axis=0) >= 0).all() and np.ptp(columns, axis=0).min() > 64
    gallery_keys = gallery.unpack()[0][:, rows, columns]
    probe_keys = [
        probes.rotated(shift).unpack()[0][:, None, rows, columns] for shift in range(-2, 3)
    ]
    collisions = np.max(
        [(rotated == gallery_keys).all(axis=2).sum(axis=2) for rotated in probe_keys], axis=0
    )
    listed, _ = method.shortlist(probes, Scoring(gallery.geometry, 2), Store(index))
    assert (listed == (collisions >= 4)).all() and 0 < listed.mean() < 0.5


def test_the_nearest_clusters_of_block_means_are_searched():
    gallery = templates(200, rows=20, columns=512)
    means = shortlist.signs(gallery).reshape(200, -1, 8).mean(axis=2)
    unit = means / np.linalg.norm(means, axis=1, keepdims=True)
    assert kmeans.block_means(gallery) / 1024 == pytest.approx(unit, abs=1e-3)
    method = kmeans.Kmeans(share=0.2, clusters=10)
    index = method.build(gallery, None)
    listed, _ = method.shortlist(gallery[:9], Scoring(gallery.geometry, 0), Store(index))
    for probe, row in zip(kmeans.block_means(gallery[:9]), listed, strict=True):
        nearest = np.linalg.norm(probe.astype(float) - index["centroids"], axis=1).argsort()[:2]
        assert (row == np.isin(index["bins"], nearest)).all()


def test_pattern_counts_are_the_intervals_of_a_burrows_wheeler_search():
    gallery = templates(30, rows=2, columns=61)
    gallery.masks[:] = np.packbits(np.ones(61, bool))
    counts = bwt.interval_lengths(gallery, 4, 2)
    for band, row in enumerate(gallery.unpack()[0][0]):
        text = "".join(map(str, row.astype(int)))
        last = "".join(rotation[-1] for rotation in sorted(text[i:] + text[:i] for i in range(61)))
        for pattern in range(16):
            ends = [0, 61]
            for bit in reversed(f"{pattern:04b}"):
                ends = [(bit == "1") * text.count("0") + last[:end].count(bit) for end in ends]
            assert counts[0, band, pattern] == ends[1] - ends[0]
    assert (bwt.interval_lengths(gallery.rotated(7), 4, 2) == counts).all()
    assert bwt.steadiest(np.array([[[0, 1, 5, 4]], [[0, 3, 5, 2]]])) == 2
