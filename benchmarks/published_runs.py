"""Reads a table of published training runs, and prices each with parcomp's time model."""

from __future__ import annotations

import csv
import math
import re
import sys
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache

from published_models import Decoder

import parcomp
from parcomp.analysis.equal_layers import equal_layers
from parcomp.analysis.graph import Graph
from parcomp.analysis.strategies import divisors
from parcomp.api.recipe import Recipe
from parcomp.cost.cluster import Cluster, from_data_sheet
from parcomp.cost.data_sheets import DATA_SHEETS, FITTED, TORUS, Constants, DataSheet
from parcomp.cost.detection import preset_of
from parcomp.cost.prices import Prices
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.passes.folding.fold import KEPT, Fold
from parcomp.passes.planning.cost_models import TimeModel
from parcomp.passes.planning.shapes import Shape
from parcomp.passes.recipes.pricer import PricedRecipe, RecipePricer
from parcomp.pipeline.record import INTERLEAVED, ONE_F_ONE_B, ZERO_BUBBLE, ZERO_BUBBLE_2P
from parcomp.support.files import read_text

GIB = 2**30
_NEEDED = ("id", "layers", "hidden", "heads", "seq", "global_batch", "device", "nodes")
_USUAL_VOCABULARY, _VOCABULARY_MULTIPLE = 50304, 128
_USUAL_MICRO_BATCH, _USUAL_CHUNKS = 2, 4
_WORTH_BALANCING = 1.1
"""No row says how its layers were dealt out. We take it that they were balanced if equal numbers
would have been this much slower."""
_VARIANTS = {
    "h100-96gb-500w": DATA_SHEETS["h100"]._replace(
        architecture="hopper-500w", memory_gb_per_second=2400
    ),
    "h800": DATA_SHEETS["h100"]._replace(node_gb_per_second=200),
    "a800": DATA_SHEETS["a100"]._replace(node_gb_per_second=200),
}
"""Devices that differ from a preset in more than the memory that their names state."""


@cache
def _data_sheet(device: str) -> DataSheet:
    sheet = next((sheet for name, sheet in _VARIANTS.items() if device.startswith(name)), None)
    if sheet is None:
        if (name := preset_of(device)) not in DATA_SHEETS:
            print(f"warning: no preset describes {device!r}, so it is an a100", file=sys.stderr)
        sheet = DATA_SHEETS.get(name, DATA_SHEETS["a100"])
    stated = re.search(r"(\d+)gb", device)
    return sheet._replace(memory_gib=int(stated[1])) if stated else sheet


def _nested(most: int, devices: int, others: set[int]) -> int:
    """The largest group, up to `most`, that divides the devices and nests with the others."""
    sizes = (n for n in divisors(devices) if all(n % x == 0 or x % n == 0 for x in others))
    return max((n for n in sizes if n <= most), default=0)


@dataclass(frozen=True, eq=False)
class Run:
    """One row. A blank cell takes what such a run usually has."""

    cells: dict[str, str]
    """The columns, and the pairs of `notes`."""

    def text(self, key: str) -> str:
        return self.cells.get(key, "")

    def number(self, key: str, default: float = 0) -> float:
        try:
            return float(self.text(key) or default)
        except ValueError:
            raise ParcompError(f"{key} must be a number, not {self.text(key)!r}; fix it") from None

    def count(self, key: str, default: int = 0) -> int:
        return int(self.number(key, default))

    @property
    def sheet(self) -> DataSheet:
        return _data_sheet(self.text("device").lower())

    @cached_property
    def _stated(self) -> Recipe:
        tp, pp, cp, ep = (self.count(key, 1) or 1 for key in ("tp", "pp", "cp", "ep"))
        devices = self.count("nodes") * self.count("devices_per_node", 8)
        dp = self.count("dp", devices // (tp * pp * cp)) or 1
        rows = max(self.count("global_batch") // dp, 1)
        usual = math.gcd(rows, _USUAL_MICRO_BATCH) if pp == 1 else 1
        zero, recompute = self.count("zero", 1), self.text("recompute").lower() or "none"
        # A group that does not tile the devices is priced as the widest one that does.
        group = _nested(self.count("fsdp_group"), dp * cp, {cp}) if zero else 0
        ep = _nested(ep, dp * cp * tp, {tp, tp * cp, tp * (group or 1)})
        return Recipe(
            dp=dp,
            tp=tp,
            pp=pp,
            cp=cp,
            ep=ep,
            zero=zero,
            fsdp_group=group or None,
            sp=tp > 1 and bool(self.count("sp", 1)),
            micro_batch=self.count("micro_batch", usual),
            recompute=recompute if recompute in ("none", "full") else "selective",
            flash=bool(self.count("flash", 1)),
        )

    @cached_property
    def recipe(self) -> Recipe:
        """Stages beyond the number of layers do nothing, so they are left out."""
        stated, layers, name = self._stated, self.count("layers"), self.text("schedule").lower()
        pp = min(stated.stages, layers)
        chunks = self.count("virtual_stages", _USUAL_CHUNKS if name in ("", INTERLEAVED) else 1)
        chunks = min(chunks, (layers + 2) // pp)
        schedule = INTERLEAVED if chunks > 1 else ONE_F_ONE_B
        if name.startswith(("zb", "zero")):
            schedule, chunks = ZERO_BUBBLE if "1" in name else ZERO_BUBBLE_2P, 1
        pipeline = {"schedule": schedule, "virtual_stages": chunks} if pp > 1 else {}
        return replace(stated, pp=pp, **pipeline).on(stated.replicas * stated.tp * stated.cp * pp)

    @property
    def devices(self) -> int:
        return self.recipe.replicas * self.recipe.tp * self.recipe.cp * self.recipe.stages

    @property
    def dtype(self) -> str:
        """f16 is priced as bf16. They cost the same, but parcomp would send the parts of an f16 sum
        in f32, which these frameworks do not."""
        return "f32" if self.text("dtype").endswith("32") else "bf16"

    @cached_property
    def decoder(self) -> Decoder:
        hidden, heads, recipe = self.count("hidden"), self.count("heads"), self.recipe
        vocab, at_once = (
            self.count("vocab", _USUAL_VOCABULARY),
            recipe.replicas * recipe.micro_batch,
        )
        ranks = self.count("mla_q_rank"), self.count("mla_kv_rank")
        return Decoder(
            hidden=hidden,
            ffn=self.count("ffn", 4 * hidden),
            heads=heads,
            kv_heads=self.count("kv_heads", heads),
            head_dim=self.count("head_dim", hidden // heads),
            vocab=math.ceil(vocab / _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE,
            seq=self.count("seq"),
            batch=math.ceil(self.count("global_batch") / at_once) * at_once,
            gated=self.text("family") != "gpt",
            tied=bool(self.count("tied")),
            dtype=self.dtype,
            has_fused_norm=bool(self.count("fused_norm", self.count("compiled", 1))),
            experts=self.count("experts"),
            top_k=self.count("top_k", 1),
            shared_ffn=self.count("shared_ffn"),
            dense_layers=self.count("dense_layers"),
            dense_ffn=self.count("dense_ffn"),
            latent_ranks=ranks if ranks[1] else (),
        )

    @property
    def launch_constant(self) -> str | None:
        """Each source has its own framework. A compiled program has no launches to wait for."""
        return None if self.sheet.node_fabric is TORUS else f"{self.text('source')}.host_launch"

    def cluster(self, constants: Constants) -> Cluster:
        sheet, each = self.sheet, math.gcd(self.count("devices_per_node", 8), self.devices)
        if gigabits := self.number("inter_node_gbps"):
            sheet = sheet._replace(network_gb_per_second=gigabits / 8 / each)
        cluster = from_data_sheet(sheet, constants)
        node, network = cluster.links
        if self.text("tp_overlap") == "fused" and self.recipe.tp > 1:
            # Its products hide the node's traffic, as they would that of the weights.
            node = node._replace(bandwidth=node.bandwidth / (1 - cluster.overlap))
        launch = self.launch_constant
        return replace(
            cluster,
            links=(node._replace(size=each), network._replace(size=self.devices // each)),
            overlap=cluster.overlap * self.count("dp_overlap", 1),
            host_launch=constants.get(launch, constants["torch.host_launch"]) if launch else 0,
        )


def read_runs(path: str) -> list[Run]:
    table = csv.DictReader(read_text(path).splitlines(), restval="")
    if missing := [name for name in _NEEDED if name not in (table.fieldnames or ())]:
        raise ParcompError(f"the table lacks the column {missing[0]}; add it", path)
    runs = []
    for row in table:
        notes = (pair.strip().partition("=") for pair in row.get("notes", "").split(";"))
        columns = {key: value.strip() for key, value in row.items() if key}
        runs.append(Run({key: value for key, _, value in notes} | columns))
    return runs


@lru_cache(maxsize=4)
def _pricer(decoder: Decoder, layers: int, options: parcomp.Options) -> RecipePricer:
    """Three layers stand for all, as they do in a search."""
    depth = layers - decoder.dense_layers
    for built in range(min(depth, len(KEPT)), depth + 1):
        program = parcomp.parallelize(decoder.build(built), options, stop_after="infer-batch")
        graph = Graph(Function(program.lowered))
        # The first or the last layer may differ a little, and then more are needed.
        if len(found := equal_layers(graph)) >= len(KEPT):
            fold = Fold(graph, found, depth - built + len(found))
            return RecipePricer(graph.function, TimeModel(options), fold)
    return RecipePricer(graph.function, TimeModel(options), fold=None)


def _with_likely_cuts(pricer: RecipePricer, recipe: Recipe) -> Recipe:
    if recipe.stages == 1 or pricer.fold is None:
        return recipe
    blocks, chunks = pricer.blocks, recipe.stages * recipe.chunks
    even, balanced = (
        blocks.unevenness(recipe.stages, blocks.between_layers(chunks, balance), True)
        for balance in (False, True)
    )
    return replace(recipe, balance=even > _WORTH_BALANCING * balanced)


class PricedRun:
    def __init__(self, run: Run, constants: Constants = FITTED) -> None:
        self.run, layers = run, run.count("layers")
        options = parcomp.Options(
            cluster=run.cluster(constants),
            optimizer="adamw",
            fused_attention=run.recipe.flash,
            expert_imbalance=1 if run.text("routing") in ("forced", "padded") else None,
        )
        pricer = _pricer(run.decoder, layers, options)
        self._priced: PricedRecipe = pricer.price(_with_likely_cuts(pricer, run.recipe))
        self._scale = run.count("global_batch") / run.decoder.batch
        if run.recipe.schedule == ZERO_BUBBLE_2P:
            # These runs start a step while later stages finish the last, so they have no fill.
            trips = pricer.micro_batches(run.recipe)
            self._scale /= 1 + Shape(run.recipe.stages, ZERO_BUBBLE_2P, trips, 1).bubble
        self.seconds = self._priced.seconds * self._scale
        self.peak_memory = self._priced.plan.peak_bytes
        """Of the tensors alone."""

    def seconds_under(self, constants: Constants) -> float:
        """The time of the same placements, under other constants."""
        prices = Prices(self.run.cluster(constants))
        return self._priced.planner.seconds_under(prices, self._priced.plan) * self._scale
