"""The ground-truth role of each parameter, traced from a forward pass without using its name.

A parameter is *multiplied* if it, or a tensor computed from parameters only, is an operand of a
matmul or convolution with an activation. Its role is *hidden* if the result reaches another such
operation, and otherwise *head*. Any other parameter that the pass reads is a (lookup) *table*.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

#: Each matmul or convolution operator, with the argument indices of its two operands.
MATMUL_OPS = dict.fromkeys(("mm", "bmm", "mv", "convolution", "_grouped_mm"), (0, 1))
MATMUL_OPS |= dict.fromkeys(("addmm", "baddbmm"), (1, 2))
LOOKUP_OPS = ("embedding", "_embedding_bag")


class DataflowTracer(TorchDispatchMode):
    def __init__(self, model, inputs):
        super().__init__()
        # For each tensor that is computed from parameters only, the names of those parameters.
        self.source_params = WeakIdKeyDictionary()
        # For each activation, the names of the parameters whose matmul output it contains.
        self.producers = WeakIdKeyDictionary()
        for name, param in model.named_parameters():
            self.source_params[param] = frozenset([name])
        for x in tree_leaves(inputs):
            if torch.is_tensor(x):
                self.producers[x] = frozenset()
        # Sets of parameter names. `consumed` has those whose output reaches another layer's matmul.
        self.read, self.multiplied, self.consumed, self.looked_up = set(), set(), set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, op_name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        param_names = frozenset().union(*(self.source_params.get(x, ()) for x in tensors))
        producers = frozenset().union(*(self.producers.get(x, ()) for x in tensors))
        is_activation = op_name in LOOKUP_OPS or any(x in self.producers for x in tensors)
        self.read |= param_names
        if op_name in LOOKUP_OPS:
            self.looked_up |= param_names
        elif op_name in MATMUL_OPS:
            left, right = (args[i] for i in MATMUL_OPS[op_name])
            # If both operands come from parameters, as in an MLP on a table, `right` is the weight.
            weight, layer_input = (right, left) if right in self.source_params else (left, right)
            if weight in self.source_params:
                self.consumed |= self.producers.get(layer_input, frozenset())
                self.multiplied |= self.source_params[weight]
                producers, is_activation = self.source_params[weight], True
        elif op_name in ("index", "index_select") and args[0] in self.source_params:
            is_activation = args[0].ndim < 3  # indexing a stack of matrices yields parameters
        for x in tree_leaves(result):
            if not torch.is_tensor(x):
                continue
            if is_activation:
                self.producers[x] = producers if x.is_floating_point() else frozenset()
                self.source_params.pop(x, None)
                if x._base is not None and op._schema.is_mutable:
                    self.producers[x._base] = self.producers.get(x._base, frozenset()) | producers
            elif param_names:
                self.source_params[x] = param_names
        return result


def trace_param_roles(model, inputs):
    """Return "hidden", "head" or "table" by parameter name.

    Covers the trainable parameters that the forward pass reads and that have at least two
    dimensions of size greater than 1.
    """
    with torch.no_grad(), DataflowTracer(model, inputs) as tracer:
        model(**inputs) if isinstance(inputs, dict) else model(*inputs)

    def get_role(name):
        if name in tracer.looked_up or name not in tracer.multiplied:
            return "table"
        return "hidden" if name in tracer.consumed else "head"

    return {
        name: get_role(name)
        for name, param in model.named_parameters()
        if param.requires_grad
        and name in tracer.read
        and sum(dim_size > 1 for dim_size in param.shape) > 1
    }
