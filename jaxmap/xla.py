"""The undocumented switches of XLA's CPU compiler that jaxmap uses, each with its way back.

None changes what is computed. JAXMAP_PLAIN_XLA=1 in the environment turns them all off.
"""

import functools
import os
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from jaxmap.graphs import ELEMENTWISE, equations

_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}
# Our own threads fill the cores, `rewrite` cuts long sums into blocks, and jax 0.10 drops barriers before it fuses.
# It also makes a kernel of any loop that it finds tiny, which must not happen within one of `run_loop`'s.
TINY_LOOP_BYTES = 1024
_PASSES_OFF = ["cpu-parallel-task-assigner", "tree_reduction_rewriter"]
_PASSES_OFF += ["cse_barrier_expander", "small-while-loop-hoisting"] * (jax.__version_info__ < (0, 11))
_ONE_CORE = {"xla_disable_hlo_passes": ",".join(_PASSES_OFF), "xla_cpu_enable_concurrency_optimized_scheduler": False}
# YNNPACK's reductions are slower than XLA's own at these sizes, and its max drops NaN in jax 0.10.
_OWN_REDUCTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_DOT"}
# The older code generator compiles a third faster, and its programs run a little slower.
_QUICK_COMPILE = {"xla_cpu_use_fusion_emitters": False}
# jax 0.10 computes atan wrongly in 512-bit vectors, and XLA may build these from it.
_NARROW_ONLY = {"atan", "atan2", "asin", "acos", "complex"}
_SIMPLE = ELEMENTWISE | {"broadcast_in_dim", "concatenate", "iota", "pad", "reshape", "slice", "squeeze", "transpose"}
_SIMPLE |= {"bitcast_convert_type", "jit", "reduce_max", "reduce_sum", "scan", "split", "stack", "unstack"}
_SIMPLE |= {"dynamic_slice"}


def _wanted() -> bool:
    return os.environ.get("JAXMAP_PLAIN_XLA") != "1"


def compiler_options(platform: str, primitives: Collection[str], *, brief: bool = False) -> dict[str, Any]:
    """The options for a program with these primitives, of those that XLA knows. A `brief` one runs in no time."""
    if platform != "cpu" or not _wanted():
        return {}
    options = _ONE_CORE | _OWN_REDUCTIONS | (_WIDE_VECTORS if _NARROW_ONLY.isdisjoint(primitives) else {})
    options |= _QUICK_COMPILE if brief and jax.__version_info__ < (0, 11) else {}
    return {name: value for name, value in options.items() if _is_known(name, value)}


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda x: x).lower(np.float32(0)).compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def run_loop(loop: Callable[..., list[Any]], inputs: list[Any], carried: int, least_bytes: float) -> list[Any]:
    """Run a scan, as one kernel if it holds only safe operations and its `carried` inputs have `least_bytes`.

    jax 0.10 otherwise pays a dispatch for each operation in each iteration. Later releases fuse such loops unasked.
    It aborts on such a kernel unless that lies within a loop over tiles, and holds none of XLA's own making.
    """
    small = sum(a.size * a.dtype.itemsize for a in inputs[:carried]) < least_bytes
    if not _wanted() or jax.__version_info__ >= (0, 11) or small:
        return loop(*inputs)
    jitted = jax.jit(loop)
    used = [equation.primitive.name for equation in equations(jitted.trace(*inputs).jaxpr)]
    if used.count("scan") != 1 or not _SIMPLE.issuperset(used):
        return jitted(*inputs)
    return [set_xla_metadata(y, xla_cpu_small_call="true", inlineable="false") for y in jitted(*inputs)]
