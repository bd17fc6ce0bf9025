"""Asks Inductor's own rules, on a CPU, whether it would capture a traced graph as a CUDA graph."""

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.compile_fx import get_static_input_idxs
from torch._inductor.cudagraph_utils import check_for_mutation_ignore_cuda_graph_managed_tensor
from torch._inductor.utils import get_first_incompatible_cudagraph_node


class Tracer:
    """Stands in for Inductor, but generates no code, which takes most of a compilation's time.

    `refusals` has an entry for each graph: why it could not be captured, or None.
    """

    def __init__(self):
        self.refusals = []

    def compile(self, graph, inputs, options):
        return aot_autograd(fw_compiler=self._judge, keep_inference_input_mutations=True)(graph, inputs)

    def _judge(self, graph, _):
        inputs = graph.graph.find_nodes(op="placeholder")
        written = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        changed = [inputs.index(node.args[0]) for node in written]
        self.refusals.append(
            check_for_mutation_ignore_cuda_graph_managed_tensor(graph, (), changed, get_static_input_idxs(0))
            or get_first_incompatible_cudagraph_node(graph)
            or next((f"a size that varies: {node}" for node in inputs if _is_size(node)), None)
        )
        return make_boxed_func(graph.forward)


def _is_size(node):
    return isinstance(node.meta.get("val"), torch.SymInt) and len(node.users) > 0
