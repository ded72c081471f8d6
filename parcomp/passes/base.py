"""What all passes share: how they get their options."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from parcomp.api import plan_file
from parcomp.api.options import DEFAULT_PRESET, Options, given
from parcomp.cost.cluster import Cluster
from parcomp.errors import ParcompError
from parcomp.ir.function import DEFAULT_DEVICES, Function


def resolve(function: Function, options: Options) -> Options:
    """`options` over the module's own, with the devices, cost model and cluster settled."""
    try:
        stored = function.setting("parcomp.options", {})
        if not isinstance(stored, dict):
            raise ParcompError("parcomp.options must be a dictionary such as {beta = 400.0}")
        inherited = given(Options(**stored))
    except ParcompError as error:
        raise ParcompError(error.message, error.place or function.place) from None
    if options.cluster:
        inherited.pop("devices", None)
    if options.plan:
        inherited |= plan_file.settings(options)
    merged = Options(**inherited | given(options))
    cluster, devices = merged.cluster, merged.devices
    if cluster and devices not in (None, cluster.devices):
        raise ParcompError(
            f"the cluster {cluster.name} has {cluster.devices} devices, not {devices}; "
            "leave out the device count, or change the cluster"
        )
    devices = cluster.devices if cluster else devices or function.setting("dist.devices")
    devices = devices or DEFAULT_DEVICES
    if function.is_local and devices != function.devices:
        message = f"this program was lowered for {function.devices} devices, not {devices}"
        raise ParcompError(f"{message}; start from the single-device one", function.place)
    imported = function.setting("parcomp.source") is not None
    model = merged.cost_model or ("time" if cluster or imported else "classic")
    if model == "time" and not cluster:
        cluster = Cluster.preset(DEFAULT_PRESET, devices)
    return merged.replace(devices=devices, cost_model=model, cluster=cluster)


@dataclass(frozen=True)
class Pass(ModulePass):
    """Any option can be given to any pass: `search-strategies{devices=8 beta=400}`."""

    options: Options = field(default_factory=Options)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        self.run(op)

    def run(self, module: ModuleOp) -> Any:
        function = Function(module)
        options = resolve(function, self.options)
        function.set("dist.devices", options.devices)
        return self.transform(function, options)

    def transform(self, function: Function, options: Options) -> Any:
        raise NotImplementedError
