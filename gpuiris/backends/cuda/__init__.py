"""The `cuda` backend. Searches are queued on the device, and only their hits leave it."""

from collections.abc import Callable, Sequence

import numpy as np

from gpuiris.backends.blocks import Block
from gpuiris.backends.cuda import forest
from gpuiris.backends.cuda.buckets import Sift, make_spectra
from gpuiris.backends.cuda.card import Card
from gpuiris.backends.cuda.device import Device
from gpuiris.backends.cuda.memory import Claim, DeviceTemplates, template_bytes
from gpuiris.backends.cuda.probes import DeviceProbes
from gpuiris.backends.cuda.routes import EXACT
from gpuiris.backends.cuda.scan import Scan
from gpuiris.backends.cuda.screen import ScreenSearch, make_sketches
from gpuiris.backends.cuda.trials import Verdicts
from gpuiris.backends.protocol import (
    Capacity,
    Descent,
    FilterShape,
    ForestSearch,
    Found,
    Queued,
    Request,
)
from gpuiris.backends.sketches import Screen, Sketches, SketchShape
from gpuiris.backends.spectra import DIMENSIONS, Basis, Candidates, ProbeSpectra, Sifting
from gpuiris.core.scores import Hits, Scoring
from gpuiris.core.templates import Array, Templates, chunks


class CudaBatch(DeviceProbes):
    def as_block(self) -> Block:
        block = Block.of(self.request.probes)
        block.copies[Claim.TEMPLATES.name] = self.templates
        return block

    def scan(self, blocks: Sequence[Block], group: int | None = None) -> Queued:
        hits = Scan(self, blocks).queue(group)
        return lambda: Found(hits())

    def screen(self, blocks: Sequence[Block], screen: Screen) -> Queued:
        return ScreenSearch(self, blocks, screen).queue()

    def search_forests(self, blocks: Sequence[Block], search: ForestSearch) -> Queued:
        return forest.ForestsSearch(self, blocks, search).queue()


class CudaBackend:
    """`outcomes` are those of the routes' trials, if there have been any."""

    name = "cuda"

    def __init__(self, device: Device, outcomes: Verdicts) -> None:
        self.device, self.card = device, Card(device, outcomes)

    @property
    def description(self) -> str:
        return f"{self.device.name}, sm_{self.device.architecture}, {self.card.routes.summary()}"

    @property
    def details(self) -> str:
        return f"{self.device.name}, sm_{self.device.architecture}; {self.card.routes.details()}"

    @property
    def capacity(self) -> Capacity:
        memory, rates = self.card.memory, self.card.routes.outcomes[EXACT].values()
        products = max((rate for rate in rates if not isinstance(rate, str)), default=0) or 5e15
        sizes = (memory.batch_bytes, memory.working_bytes // 8, memory.resident_bytes)
        return Capacity(products / 2, 1, *sizes, memory.working_bytes // 2 + memory.batch_bytes)

    def prepare(self, request: Request) -> CudaBatch:
        return CudaBatch(self.card, request)

    def scan(
        self,
        probes: Templates,
        gallery: Templates,
        rows: slice,
        scoring: Scoring,
        min_keys: Array,
        group: int | None = None,
    ) -> Hits:
        if not len(probes) or rows.start == rows.stop:
            return Hits.join([])
        block = Block.of(gallery[rows], rows.start)
        return self.prepare(Request.of(probes, scoring, min_keys)).scan([block], group)().hits

    def score_pairs(
        self, probes: Templates, gallery: Templates, pairs: Array, scoring: Scoring, min_keys: Array
    ) -> Hits:
        if not pairs.size:
            return Hits.join([])
        # Only the templates that the pairs name are sent.
        named, listed = np.unique(pairs[0], return_inverse=True)
        batch = self.prepare(Request.of(probes[named], scoring, min_keys[named]))
        return batch.score([Block.of(gallery)], np.array([listed, pairs[1]])).renumbered(
            probes=named
        )

    def sketch(
        self, templates: Templates, shape: SketchShape, shifts: Array, query: bool
    ) -> Sketches:
        lines = (len(templates), len(shifts))
        bits = np.empty((*lines, shape.bits // 8), np.uint8)
        sketches = Sketches(bits, *np.empty((2, *lines), np.int32))
        each = template_bytes(shape.geometry) + len(shifts) * shape.bits // 8
        for chunk in chunks(len(templates), max(1, self.card.pass_bytes // each)):
            uploaded = DeviceTemplates.upload(self.device, [templates[chunk]])
            made = make_sketches(self.device, uploaded, shape, shifts, query)
            for whole, part in zip(sketches, made, strict=True):
                whole[chunk] = self.device.download(part).reshape(whole[chunk].shape)
        return sketches

    def spectra(self, templates: Templates, basis: Basis) -> Array:
        spectra = np.empty((len(templates), DIMENSIONS), np.int8)
        each = template_bytes(basis.geometry) + DIMENSIONS
        for chunk in chunks(len(templates), max(1, self.card.pass_bytes // each)):
            uploaded = DeviceTemplates.upload(self.device, [templates[chunk]])
            spectra[chunk] = self.device.download(make_spectra(self.device, uploaded, basis))
        return spectra

    def sift(
        self,
        probes: ProbeSpectra,
        blocks: Sequence[Block],
        sifting: Sifting,
        advance: Callable[[int], None],
    ) -> Candidates:
        return Sift(self.card, probes, sifting).run(blocks, advance)

    def bloom_filters(self, templates: Templates, shape: FilterShape, shifts: Array) -> Array:
        nodes = np.empty((len(templates), len(shifts), *shape.node_shape), np.uint32)
        each = template_bytes(shape.geometry) + nodes[:1].nbytes
        for chunk in chunks(len(templates), max(1, self.card.pass_bytes // each)):
            uploaded = DeviceTemplates.upload(self.device, [templates[chunk]])
            filters = forest.make_filters(self.device, uploaded, shape, shifts)
            nodes[chunk] = self.device.download(filters)
        return nodes

    def select_roots(self, probes: Array, roots: Array, weights: Array, count: int) -> Array:
        device, trees = self.device, len(weights)
        route = forest.roots_route(self.card, probes.shape[2], int(probes[:, :, -1].max(initial=0)))
        uploaded = device.upload(roots[:trees]), device.upload(weights, np.int32)
        selected = np.empty((3, len(probes), count), np.int32)
        each = probes[:1].nbytes + 4 * trees * (probes.shape[1] + 4)
        for chunk in chunks(len(probes), max(1, self.card.pass_bytes // each)):
            queries = device.upload(probes[chunk])
            best = forest.select_roots(device, route, queries, *uploaded, count)
            selected[:, chunk] = device.download(best)
        return selected

    def descend(self, probes: Array, nodes: Array, selected: Array, rule: Descent) -> Array:
        trees, renumbered = np.unique(selected[0], return_inverse=True)
        starts = np.array([renumbered.reshape(selected.shape[1:]), *selected[1:]], np.int32)
        upload = self.device.upload
        ends = forest.descend(
            self.device, upload(probes), upload(nodes[trees]), upload(starts), rule
        )
        return self.device.download(ends)
