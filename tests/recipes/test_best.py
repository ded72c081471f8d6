"""The best recipe against trying every knob."""

import contextlib
import itertools
from dataclasses import replace

import pytest

import parcomp
from benchmarks.networks import Transformer
from parcomp.api.recipe import Recipe
from parcomp.ir.function import Function
from parcomp.passes.planning.cost_models import TimeModel
from parcomp.passes.recipes.baselines import fold_for_recipes
from parcomp.passes.recipes.pricer import RecipePricer

MODEL, BATCH = Transformer(4, 4096, 32, 16384, 8192, 2048), 16


def options_for(cluster, gigabytes):
    cluster = replace(parcomp.Cluster.named(cluster), memory=int(gigabytes * 1e9))
    return parcomp.Options(cluster=cluster, optimizer="adamw", stages="auto")


def every_recipe(devices):
    knobs = itertools.product((1, 2, 4), (1, 2), (1, 3), (1, 4), ("none", "selective", "full"))
    for tp, pp, zero, size, recompute in knobs:
        recipe = Recipe(tp=tp, pp=pp, zero=zero, sp=tp > 1, micro_batch=size, recompute=recompute)
        with contextlib.suppress(parcomp.ParcompError):
            yield recipe.on(devices)


@pytest.mark.parametrize(("cluster", "gigabytes"), [("a100:1x4", 10), ("v100:2x2", 13)])
def test_no_recipe_that_fits_is_notably_faster_than_the_best(cluster, gigabytes):
    options = options_for(cluster, gigabytes)
    plan = parcomp.parallelize(MODEL.build(BATCH), options).plan
    best = plan.baselines["best-recipe"]
    step = parcomp.parallelize(MODEL.build(BATCH), options, stop_after="infer-batch").lowered
    pricer = RecipePricer(
        Function(step), TimeModel(options), fold_for_recipes(Function(step), options)
    )
    priced = [pricer.price(recipe) for recipe in every_recipe(4)]
    assert not all(each.fits for each in priced)
    assert best.fits and best.step_seconds <= 1.02 * min(x.seconds for x in priced if x.fits)
    assert best.step_seconds == min(x.step_seconds for x in plan.baselines.values() if x.fits)
    assert plan.step_seconds <= 1.005 * best.step_seconds

    followed = parcomp.parallelize(MODEL.build(BATCH), options, recipe=plan.best_recipe).plan
    assert followed.fits and followed.step_seconds == pytest.approx(best.step_seconds, rel=0.05)


def test_the_best_recipe_keeps_to_the_options():
    options = options_for("a100:1x4", 80).replace(stages=2, micro_batches=2, recompute="full")
    best = Recipe.read(parcomp.parallelize(MODEL.build(BATCH), options).plan.best_recipe)
    assert (best.pp, best.recompute, best.dp * best.micro_batch) == (2, "full", BATCH // 2)
