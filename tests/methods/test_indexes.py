"""The chapter's wavelet tree and the three indexes that it is compared with."""

import math
from dataclasses import replace

import numpy as np
import pytest
import pywt
from helpers import as_dict, contents, people

import gpuiris
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Geometry, Templates
from gpuiris.gallery.store import Store
from gpuiris.methods import METHODS, beacon, bwt, kmeans, shortlist, wavelet
from gpuiris.search.runners import find_hits, find_pairs
from gpuiris.search.setup import Setup

NAMES = ["beacon", "wavelet", "kmeans", "bwt"]


def templates(count, **options):
    arrays = people(count, **options)
    return Templates.pack(arrays["codes"], arrays["masks"])


@pytest.mark.parametrize("shape", [(20, 256), (1, 9), (3, 1), (70, 45)])
def test_the_widest_parameter_is_exhaustive_search(shape, here, small_segments):
    arrays = people(257, rows=shape[0], columns=shape[1], hard=True, duplicates=0.2)
    arrays["codes"][100:170], arrays["masks"][100:170] = arrays["codes"][0], arrays["masks"][0]
    gpuiris.enroll("g", arrays, skip_bad=True)
    gpuiris.remove("g", arrays["ids"][101])
    setup = Setup.make(gpuiris.Gallery("g"), gpuiris.Settings(threshold=0.44))
    probes = setup.gallery.templates(np.arange(9))

    def found(method):
        pairs = find_pairs(replace(setup, method=method))
        best = find_hits(replace(setup, method=method, goal=replace(setup.goal, top=4)), probes)
        return as_dict(pairs), as_dict(best)

    exact = found(setup.method)
    assert len(exact[0]) > 2000 and len(exact[1]) > 20
    for method in map(METHODS.get, NAMES):
        widest = {method.parameter: method.widest}
        assert found(method.fit(setup.gallery, setup.backend, setup.goal, widest)) == exact


@pytest.fixture(scope="module")
def rotated_and_masked(tmp_path_factory):
    """A search of 800 eyes, and a second capture of 150 of them."""
    options, folder = (
        {"duplicates": 0, "rows": 20, "columns": 512, "rotation": 8},
        tmp_path_factory.mktemp("eyes"),
    )
    gpuiris.enroll(folder / "g", people(800, **options))
    setup = Setup.make(gpuiris.Gallery(folder / "g"), gpuiris.Settings(threshold=0.35))
    return setup, templates(150, visit=1, **options)


@pytest.mark.parametrize(
    ("name", "parameters", "gamma"),
    [
        ("beacon", [6, 2, 1], 0.96),
        ("wavelet", [0.9, 1.2, 1.35], 0.91),
        ("kmeans", [0.05, 0.2, 0.6], 0.76),
        ("bwt", [0.1, 0.4, 0.8], 0.55),
    ],
)
def test_the_parameter_trades_hits_for_penetration(name, parameters, gamma, rotated_and_masked):
    (setup, probes), rates = rotated_and_masked, []
    for value in parameters:
        method = METHODS[name].fit(
            setup.gallery, setup.backend, setup.goal, {METHODS[name].parameter: value}
        )
        index = method.index(setup.gallery.segment(0), setup.backend)
        listed = method.shortlist(probes, setup.goal.scoring, index)[0]
        rates.append((listed.diagonal().mean(), listed.mean()))
    for values in zip(*rates, strict=True):
        assert list(values) == sorted(values) and values[0] < values[-1]
    assert max(math.sqrt(hit * (1 - penetration)) for hit, penetration in rates) > gamma


def test_builds_are_repeatable_and_run_under_dask(here, small_segments):
    distributed = pytest.importorskip("distributed")
    gpuiris.enroll("g", people(600, duplicates=0.2))
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, processes=False, memory_limit=0, **options) as local:
        for name in NAMES:
            settings = {"method": name, "max_shift": 4}
            pairs = list(gpuiris.dedup("g", scheduler=local.scheduler_address, **settings).pairs)
            built = {path: data for path, data in contents("g/index").items() if name in path.name}
            gpuiris.index("g", name)
            assert len(built) == 3 and built.items() <= contents("g/index").items()
            assert list(gpuiris.dedup("g", **settings).pairs) == pairs and len(pairs) > 50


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
