"""One case for each limit of the array, on a small design that is otherwise sound."""

from pathlib import Path

import pytest

from npuc.dialect.aie import DesignError, parse_design, verify_design
from npuc.dialect.errors import NpuError
from npuc.dialect.target import NPU1, NPU2, Target

SOUND = (Path(__file__).parent / "small_design.mlir").read_text()
OPS, CODE = "// more ops", "// more code"
CORE_BD = "{static_len = 16 : i32}"
PATTERN = "static_sizes = array<i64: 4, 8>, static_strides = array<i64: 16, 1>"
RELEASE = '"aie.use_lock"(%empty, %amount) {action = 1 : i32} : (index, i32) -> ()'


def verify(edits: dict[str, str], target: Target = NPU2) -> None:
    text = SOUND.replace("device = 8", f"device = {target.device_code}")
    for old, new in edits.items():
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    module = parse_design(text)
    verify_design(module.operation, target)


def pattern(sizes: str, strides: str) -> str:
    return f"static_sizes = array<i64: {sizes}>, static_strides = array<i64: {strides}>"


def core_pattern(sizes: str, strides: str) -> dict[str, str]:
    return {CORE_BD: f"{{static_len = 16 : i32, {pattern(sizes, strides)}}}"}


def padding(*amounts: int) -> str:
    pairs = ", ".join(f"<const_pad_before = 0, const_pad_after = {n}>" for n in amounts)
    return f"pad_dimensions = #aie<bd_pad_layout_array[{pairs}]>"


def flow(source: str, source_channel: int, sink: str, sink_channel: int) -> str:
    ends = f"source_channel = {source_channel} : i32, dest_channel = {sink_channel} : i32"
    bundles = "source_bundle = 1 : i32, dest_bundle = 1 : i32"
    return f'"aie.flow"({source}, {sink}) {{{bundles}, {ends}}} : (index, index) -> ()\n'


def sequence(buffers: int, body: str = "") -> str:
    arguments = ", ".join(f"%a{n}: memref<4xi32>" for n in range(buffers))
    return f'"aie.runtime_sequence"() ({{ ^bb0({arguments}): {body} }}) : () -> ()'


def long_chain(count: int) -> dict[str, str]:
    descriptor = f'"aie.dma_bd"(%slot) {CORE_BD} : (memref<1024xi32>) -> ()'
    links = "".join(
        f'[^b{n}] : () -> ()\n^b{n}: {descriptor}\n"aie.next_bd"()' for n in range(count)
    )
    return {'"aie.next_bd"()[^receive]': f'"aie.next_bd"(){links}[^receive]'}


FIVE_DOWN = "".join(
    flow(source, channel, "%memtile", sink)
    for sink, (source, channel) in enumerate(
        [("%core", 0), ("%core", 1), ("%north", 0), ("%north", 1), ("%east", 0)]
    )
)
RTP = """%v = arith.constant 1 : i32
"aiex.npu.rtp_write"(%v) {buffer = @kept, index = 64 : ui32} : (i32) -> ()"""
STACK_HOG = "%big = memref.alloca() : memref<4096xi32>"
MANY_ADDS = "\n".join(f"%sum{n} = arith.addi %words, %words : vector<16xi32>" for n in range(6000))
FORTY_LIVE = "\n".join(
    [f"%v{n} = vector.load %slot[%i] : memref<1024xi32>, vector<16xi32>" for n in range(40)]
    + [f"vector.store %v{n}, %slot[%i] : memref<1024xi32>, vector<16xi32>" for n in range(40)]
)
SWITCH = "scf.index_switch %i case 0 { scf.yield } default { }"
FILLER = """%rest = "aie.buffer"(%core) {address = 5120 : i32} : (index) -> memref<60416xi8>"""
CALL = '"func.call"(%amount) {callee = @f} : (i32) -> ()'

FAULTS = {
    "is not an npu2": {"device = 8": "device = 4"},
    r"core \(8, 2\) lies outside": {"col = 1 :": "col = 8 :"},
    r"core \(1, 2\) lies outside the 1 columns": {"device = 8": "device = 9"},
    r"core \(0, 6\) lies outside": {"row = 3": "row = 6"},
    r"core \(0, 2\) is declared 2 times": {"col = 1 :": "col = 0 :"},
    r"shim \(0, 0\) has no core": {'"aie.core"(%core)': '"aie.core"(%shim)'},
    "buffer slot .* has no address": {"address = 1024 : i32, ": ""},
    "buffer slot .* overlaps the stack .* by 64": {"address = 1024": "address = 960"},
    "buffer kept .* overlaps buffer slot": {
        '"aie.buffer"(%north) {address = 8192': '"aie.buffer"(%core) {address = 5056'
    },
    "buffer kept .* ends at 65600": {"address = 8192": "address = 65344"},
    "buffer staged .* ends at 524292": {"address = 0": "address = 507908"},
    "buffer kept .* at 8224 is not aligned to 64": {"address = 8192": "address = 8224"},
    r"core \(0, 2\) cannot reach buffer kept": {'"aie.buffer"(%north)': '"aie.buffer"(%east)'},
    "S2MM 0 .* cannot reach buffer slot": {'"aie.buffer"(%core)': '"aie.buffer"(%north)'},
    "lock 16 .* needs a number from 0 to 15": {"lockID = 1": "lockID = 16"},
    "lock 0 .* is declared 2 times": {"lockID = 1": "lockID = 0"},
    "starts at 64": {"init = 1": "init = 64"},
    "S2MM 0 .* uses lock 0 .* with 100": {"%one = arith.constant 1": "%one = arith.constant 100"},
    r"core \(0, 2\) cannot reach lock 1": {
        '%full = "aie.lock"(%core)': '%full = "aie.lock"(%east)'
    },
    "keeps acquiring lock 0 .* nothing releases": {RELEASE: ""},
    r"deadlock: S2MM 0 .* waits for lock 0 .*; core \(0, 2\) waits for lock 1": {
        "init = 1": "init = 0"
    },
    r"there is no S2MM 2 of core \(0, 2\)": {"channel_index = 0": "channel_index = 2"},
    "S2MM 1 .* has descriptors but no flow": {"channel_index = 0": "channel_index = 1"},
    "a flow uses MM2S 2 of shim": {OPS: flow("%shim", 2, "%memtile", 0)},
    "2 circuits end in S2MM 0": {OPS: flow("%shim", 0, "%core", 0)},
    "5 streams go down between rows 1 and 2; 4 fit": {"device = 8": "device = 9", OPS: FIVE_DOWN},
    "packet id 32": {
        OPS: '"aie.packet_flow"() ({"aie.end"() : () -> ()}) {ID = 32 : i8} : () -> ()'
    },
    "a cascade goes": {OPS: '"aie.cascade_flow"(%core, %north) : (index, index) -> ()'},
    "runs its task 257 times": {"repeat_count = 3": "repeat_count = 256"},
    "uses descriptor 23, not one of 24 to 47": {"bd_id = 24": "bd_id = 23"},
    "needs 17 descriptors where it has 16": long_chain(16),
    "an? offset of 2 bytes": {"static_offset = 0": "static_offset = 1"},
    "a length of 62 bytes": {"static_len = 32": "static_len = 31"},
    "moves 16384 words": {"static_len = 16 ": "static_len = 16384 "},
    "reaches element 1024 of a buffer of 1024": {"static_len = 16 ": "static_len = 1025 "},
    "reaches element 12295 of a buffer of 8192": {PATTERN: pattern("4, 8", "4096, 1")},
    "has 4 dimensions; a core has 3": core_pattern("2, 2, 2, 2", "8, 4, 2, 1"),
    "a wrap of 256": core_pattern("2, 256", "256, 1"),
    "a stride of 8193 words": core_pattern("1, 16", "8193, 1"),
    "a stride of 0 words": core_pattern("2, 8", "0, 1"),
    "a size of 514": {PATTERN: pattern("2, 514", "514, 1")},
    "an inner stride of 4 over 16-bit": {PATTERN: pattern("4, 8", "2, 4")},
    "dimension 1 that is not whole words": {PATTERN: pattern("4, 8", "9, 1")},
    "pads, which only a memtile's MM2S": {CORE_BD: f"{{static_len = 16 : i32, {padding(1)}}}"},
    "pads dimension 0 by 64": {PATTERN: f"{PATTERN}, {padding(0, 128)}"},
    "pads dimension 1 by 32": {PATTERN: f"{PATTERN}, {padding(32, 0)}"},
    "takes 17 host buffers": {OPS: sequence(17)},
    "rtp_write to word 64 of kept": {OPS: sequence(1, RTP)},
    "vector.store of 64 bytes is not aligned to 64": {
        "%kept[%i]": "%kept[%odd]",
        CODE: "%eight = arith.constant 8 : index\n%odd = arith.addi %i, %eight : index",
    },
    "vector.store at element 64 lies outside": {"%kept[%i]": "%kept[%stop]"},
    "names @f, which the device does not hold": {CODE: CALL},
    r"calls @f as \(i32\) -> \(\), but it is \(\) -> \(\)": {
        OPS: "func.func @f() { func.return }",
        CODE: CALL,
    },
    r"needs an estimated 16\d\d\d bytes of stack, and has 1024": {CODE: STACK_HOG},
    r"needs an estimated 1\d\d\d bytes of stack": {CODE: FORTY_LIVE},
    "bytes of program memory, and has 16384": {CODE: MANY_ADDS},
    "8 bytes of free memory for constants, and has 0": {OPS: FILLER, CODE: SWITCH},
}


@pytest.mark.parametrize("target", [NPU1, NPU2], ids=lambda target: target.name)
def test_the_sound_design_passes(target: Target) -> None:
    verify({}, target)


@pytest.mark.parametrize("message", FAULTS)
def test_each_fault_is_named(message: str) -> None:
    with pytest.raises(DesignError, match=message):
        verify(FAULTS[message])


@pytest.mark.parametrize(
    "edits",
    [
        long_chain(15),
        core_pattern("2, 255", "256, 1"),
        {PATTERN: f"{PATTERN}, {padding(31, 126)}"},
        {"init = 1": "init = 63"},
        {"init = 1": "init = 0", OPS: sequence(5, '"aiex.set_lock"(%empty) : (index) -> ()')},
        {CODE: FORTY_LIVE, '"aie.end"() : () -> ()\n  }) : (index) -> index\n  "aie.end"': (
            '"aie.end"() : () -> ()\n  }) {stack_size = 2048 : i32} : (index) -> index\n  "aie.end"'
        ), "address = 1024": "address = 2048"},
    ],
)  # fmt: skip
def test_a_design_at_a_limit_passes(edits: dict[str, str]) -> None:
    verify(edits)


def test_npu1_needs_only_32_bytes_of_alignment() -> None:
    verify({"address = 8192": "address = 8224"}, NPU1)
    with pytest.raises(DesignError, match="not aligned to 32"):
        verify({"address = 8192": "address = 8208"}, NPU1)


def test_recursion_has_no_stack_bound() -> None:
    function = f"func.func @f(%amount: i32) {{ {CALL}\nfunc.return }}"
    with pytest.raises(NpuError, match="f calls itself"):
        verify({OPS: function, CODE: CALL})
