"""Counts one device's work in a compiled XLA program, from its HLO text.

XLA's cost analysis counts a loop's body once. This module multiplies it by the trip count.
"""

import math
import re
from collections import Counter
from functools import cache

INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)")
ARRAY = re.compile(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")


def count_program_work(text):
    """Return the counts of matmul flops, eigensolves, collectives, and collective output bytes.

    A conditional counts as its costlier branch, so the result describes a step with a gap test.
    """
    computations, types = {}, {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(", line):
            body = computations[header[2]] = []
            entry = header[2] if header[1] else None
        elif instruction := INSTRUCTION.match(line):
            name, types[name], operation, operands_text = instruction.groups()
            body.append((types[name], operation, operands_text))
        elif line == "}" and entry:
            entry_name = entry

    def count_instruction_work(result_type, operation, operands_text):
        if operation in COLLECTIVES:
            return Counter(collectives=1, bytes=compute_type_bytes(result_type))
        if operation == "dot":
            lhs_shape = parse_shape(types[re.search(r"%([\w.-]+)", operands_text)[1]])
            axes = re.search(r"lhs_contracting_dims={([\d,]*)}", operands_text)[1].split(",")
            contracted_size = math.prod(lhs_shape[int(axis)] for axis in axes if axis)
            return Counter(flops=2 * contracted_size * math.prod(parse_shape(result_type)))
        if operation == "custom-call" and "syev" in operands_text:
            return Counter(eigensolves=math.prod(parse_shape(result_type)[:-2]))
        return Counter()

    @cache
    def count_computation_work(computation):
        total = Counter()
        for result_type, operation, operands_text in computations[computation]:
            callee_work = Counter()
            for name in re.findall(r"%([\w.-]+)", operands_text.partition("), ")[2]):
                if name in computations:
                    callee_work |= count_computation_work(name)
            trip_count = 1
            if operation == "while" and callee_work:
                trip_count = int(re.search(r'known_trip_count":{"n":"(\d+)"', operands_text)[1])
            total += count_instruction_work(result_type, operation, operands_text)
            total += Counter({key: trip_count * amount for key, amount in callee_work.items()})
        return total

    return count_computation_work(entry_name)


def parse_shape(type_text):
    """Return the shape of the first array in an HLO type."""
    return [int(dim_size) for dim_size in ARRAY.search(type_text)[2].split(",") if dim_size]


def compute_type_bytes(type_text):
    sizes = [(int(bits or 8), dims.split(",")) for bits, dims in ARRAY.findall(type_text)]
    return sum(bits // 8 * math.prod(int(n) for n in dims if n) for bits, dims in sizes)
