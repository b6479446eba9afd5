"""Estimate the cost of a GPU program from the text of its optimized HLO module.

A kernel moves its operands and results through device memory once, however often it reads them and
whatever the cache holds. It takes the longer of that traffic and its products at the card's rates.
"""

import math
import re
from collections import Counter
from typing import NamedTuple

# NVIDIA's figures for an H100 SXM, and a typical delay between two kernels.
BYTES_PER_SECOND, LAUNCH_SECONDS = 3.35e12, 3e-6
FLOAT32_RATE, TF32_RATE, HALF_RATE, INT8_RATE = 67e12, 495e12, 989e12, 1979e12
# Operations per second by algorithm or operand type. All but "f32" and "f64" use tensor cores.
RATES = {
    "f32": FLOAT32_RATE,
    "f64": FLOAT32_RATE,
    "tf32": TF32_RATE,
    "f16": HALF_RATE,
    "bf16": HALF_RATE,
    "s8": INT8_RATE,
    "bf16_bf16_f32": HALF_RATE,
    "bf16_bf16_f32_x3": HALF_RATE / 3,
    "bf16_bf16_f32_x6": HALF_RATE / 6,
}
FREE_OPCODES = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
SLICE_OPCODES = {"slice", "dynamic-slice", "gather"}
INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)")


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    def find_attribute(self, pattern):
        match = re.search(pattern, self.attributes)
        return match and match[1]


class Kernel(NamedTuple):
    name: str
    launch_count: int
    byte_count: int  # of one launch
    flops: Counter  # of one launch, by key of `RATES`

    def estimate_seconds(self):
        arithmetic = sum(count / RATES[precision] for precision, count in self.flops.items())
        longest = max(arithmetic, self.byte_count / BYTES_PER_SECOND)
        return self.launch_count * (LAUNCH_SECONDS + longest)


def parse_module(text):
    """Return the instructions of each computation by name; the entry computation is `ENTRY`."""
    computations = {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY) .*\{$|%(\S+) \(.*\{$", line):
            instructions = computations[header[1] or header[2]] = {}
        elif computations and (match := INSTRUCTION.match(line)):
            name, shape, opcode, operands, attributes = match.groups()
            names = re.findall(r"%([\w.-]+)", operands)
            instructions[name] = Instruction(name, shape, opcode, names, attributes)
    return computations


def parse_arrays(shape):
    """Return the element type and dimensions of each array in the HLO `shape`."""
    arrays = re.findall(r"(\w+)\[([\d,]*)\]", shape)
    return [(dtype, [int(size) for size in sizes.split(",") if size]) for dtype, sizes in arrays]


def count_bytes(shape):
    bits = (
        math.prod(sizes) * (8 if dtype == "pred" else int(re.search(r"\d+", dtype)[0]))
        for dtype, sizes in parse_arrays(shape)
    )
    return sum(bits) // 8


def count_read_bytes(operand, body):
    """Return the bytes of `operand` that the instructions in `body` read: all of it, or slices."""
    total = 0
    for user in (each for each in body.values() if operand.name in each.operands):
        is_source = user.operands[0] == operand.name
        if user.opcode == "bitcast":
            total += count_read_bytes(user, body)
        elif is_source and user.opcode in SLICE_OPCODES:
            total += count_bytes(user.shape)
        elif not (is_source and user.opcode == "dynamic-update-slice"):  # which updates in place
            return count_bytes(operand.shape)
    return min(total, count_bytes(operand.shape))


def count_written_bytes(result, body):
    if result.opcode in ("tuple", "bitcast"):
        return sum(count_written_bytes(body[name], body) for name in result.operands)
    is_update = result.opcode == "dynamic-update-slice"
    return count_bytes(body[result.operands[1]].shape if is_update else result.shape)


def count_flops(instruction, scope, computations):
    """Return the operations of the matrix products in `instruction`, by key of `RATES`."""
    if callee := instruction.find_attribute(r"calls=%([\w.-]+)"):
        body = computations[callee]
        return sum((count_flops(each, body, computations) for each in body.values()), Counter())
    axes = instruction.find_attribute(r"lhs_contracting_dim\w*\W+?([\d\",]+)[}\]]")
    if axes is None:
        return Counter()
    precision, sizes = parse_arrays(scope[instruction.operands[0]].shape)[0]
    depth = math.prod(sizes[int(axis)] for axis in re.findall(r"\d+", axes))
    if algorithm := instruction.find_attribute(r"(?i)dot_(\w+_f32(?:_x\d)?)\b"):
        precision = algorithm.lower()
    elif precision == "f32" and "highest" not in instruction.attributes.lower():
        precision = "tf32"
    return Counter({precision: 2 * depth * math.prod(parse_arrays(instruction.shape)[0][1])})


def iterate_kernels(computations, default_trip_count=1, name="ENTRY", launch_count=1):
    """Yield the kernels of the computation `name`. `default_trip_count` is for dynamic loops."""
    scope = computations[name]
    for instruction in scope.values():
        if instruction.opcode == "while":
            trip_count = instruction.find_attribute(r'"known_trip_count":\{"n":"(\d+)')
            count = round(launch_count * float(trip_count or default_trip_count))
            body_name = instruction.find_attribute(r"body=%([\w.-]+)")
            yield from iterate_kernels(computations, default_trip_count, body_name, count)
        elif instruction.opcode in ("call", "conditional"):
            for callee in re.findall(r"%([\w.-]+)", instruction.attributes):
                if callee in computations:
                    yield from iterate_kernels(
                        computations, default_trip_count, callee, launch_count
                    )
        elif instruction.opcode not in FREE_OPCODES:
            inputs = [scope[operand] for operand in dict.fromkeys(instruction.operands)]
            body, root = scope, instruction
            if callee := instruction.find_attribute(r"calls=%([\w.-]+)"):
                body = computations[callee]
                inputs = [each for each in body.values() if each.opcode == "parameter"]
                root = [*body.values()][-1]
            users = body if callee else {instruction.name: instruction}
            byte_count = sum(count_read_bytes(each, users) for each in inputs)
            byte_count += count_written_bytes(root, body)
            flops = count_flops(instruction, scope, computations)
            yield Kernel(instruction.name, launch_count, byte_count, flops)


def estimate_cost(text, default_trip_count=1):
    """Return the launches, traffic, products and implied time of the HLO module `text`."""
    kernels, flops = [*iterate_kernels(parse_module(text), default_trip_count)], Counter()
    for kernel in kernels:
        flops.update({name: kernel.launch_count * count for name, count in kernel.flops.items()})
    on_tensor_cores = flops.total() - flops["f32"] - flops["f64"]
    return {
        "kernel_launches": sum(kernel.launch_count for kernel in kernels),
        "bytes_moved": sum(kernel.launch_count * kernel.byte_count for kernel in kernels),
        "flops_by_precision": dict(flops),
        "tensor_core_fraction": round(on_tensor_cores / max(1, flops.total()), 4),
        "estimated_seconds": float(f"{sum(kernel.estimate_seconds() for kernel in kernels):.3g}"),
    }
