"""Small networks under a parallel layout that is given as the option `recipe`.

Few random programs have the batch, the sequence and the weights that its knobs speak of.
"""

from random import Random

from parcomp.api.recipe import FSDP, Recipe
from parcomp.errors import ParcompError
from parcomp.ir.attributes import spec_of
from parcomp.pipeline.record import SCHEDULES, chunks_a_stage
from parcomp.sharding.spec import Spec

MOST_DEVICES = 8
VOCABULARY = 7


class Network:
    """Its values are `[batch, sequence, width]`, and its layers are drawn alike."""

    def __init__(self, draft, recipe):
        self.draft, self.b, self.recipe = draft, draft.b, recipe
        self.weights = []
        rows = recipe.replicas * (recipe.micro_batch or 1) * draft.one(1, 2)
        # Only a batch that is cut into micro-batches must divide.
        rows += recipe.micro_batch is None and draft.chance(0.2)
        self.shape = (rows, draft.one(2, 3, 4), draft.one(3, 4))

    def weight(self, *shape):
        self.weights.append(self.draft.argument(Spec(shape, self.draft.usual_dtype)))
        return self.weights[-1]

    def _mlp(self, x, rng):
        width, hidden = self.shape[-1], rng.choice([5, 6, 8])
        y = self.b.relu(self.b.matmul(x, self.weight(width, hidden)))
        return self.b.matmul(y, self.weight(hidden, width))

    def _attention(self, x, rng):
        b, (rows, length, width), heads = self.b, self.shape, rng.choice([2, 3, 4])
        by_head = b.reshape(
            b.matmul(x, self.weight(width, 2 * heads)), shape=(rows, length, heads, 2)
        )
        q = b.transpose(by_head, perm=(0, 2, 1, 3))
        y = b.transpose(
            b.attention(q, q, q, scale=0.4, causal=rng.random() < 0.5), perm=(0, 2, 1, 3)
        )
        return b.matmul(
            b.reshape(y, shape=(rows, length, 2 * heads)), self.weight(2 * heads, width)
        )

    def _experts(self, x, rng):
        width, experts = self.shape[-1], self.recipe.ep * rng.choice([1, 2])
        attrs = {"dtype": spec_of(x).dtype}
        ids = self.b.argmax(self.b.matmul(x, self.weight(width, experts)), dim=2)
        y = self.b.grouped_matmul(x, self.weight(experts, width, 6), ids, **attrs)
        return self.b.grouped_matmul(y, self.weight(experts, 6, width), ids, **attrs)

    def layer(self, x, seed):
        rng = Random(seed)
        y = self.b.rms_norm(x, axes=(2,), epsilon=0.5) if rng.random() < 0.15 else x
        block = rng.choice([self._mlp, self._mlp, self._attention])
        if self.recipe.ep > 1:
            block = self._experts
        return self.b.add(x, block(y, rng))

    def build(self):
        """The batch, and the last layer's result."""
        draft, embeds = self.draft, self.draft.chance(0.3)
        spec = Spec(self.shape[:2], "i32") if embeds else Spec(self.shape, draft.usual_dtype)
        x = batch = draft.argument(spec)
        if embeds:
            x = self.b.gather(self.weight(VOCABULARY, self.shape[-1]), batch, dims=(0,))
        seed = draft.rng.random()
        # Equal layers are folded, if there are enough of them.
        for _ in range(max(draft.one(1, 1, 1, 1, 1, 1, 2, 4), self.recipe.stages)):
            x = self.layer(x, seed)
        draft.values.append(x)
        return batch, x


def _knobs(rng):
    knobs = {knob: rng.choice([1, 1, 2]) for knob in ("tp", "cp", "pp", "ep")}
    knobs |= {"dp": rng.choice([1, 2, 2, 3, 4]), "zero": rng.randint(0, FSDP)}
    knobs |= {knob: rng.random() < 0.5 for knob in ("sp", "balance")}
    knobs["flash"] = rng.random() < 0.8
    knobs["micro_batch"] = rng.choice([None, None, 1, 2])
    knobs["recompute"] = rng.choice([None, None, "selective", "full"])
    if knobs["zero"] and rng.random() < 0.2:
        knobs["fsdp_group"] = 2
    if knobs["pp"] > 1:
        knobs["schedule"] = rng.choice(SCHEDULES)
        knobs["virtual_stages"] = chunks_a_stage(knobs["schedule"])
    return knobs


def random_recipe(rng):
    """One whose knobs agree with each other, and its devices."""
    while True:
        recipe = Recipe(**_knobs(rng))
        devices = recipe.replicas * recipe.tp * recipe.cp * recipe.stages
        try:
            recipe.on(devices)
        except ParcompError:
            continue
        if devices <= MOST_DEVICES:
            return recipe, devices
