"""The intrinsics that cores may call. mlir-aie passes any `llvm.` name on, even a made-up one.

These are the ones that mlir-aie's XLLVM dialect declares, and so that Peano is known to have.
"""

from npuc.dialect.target import AIE2, AIE2P
from npuc.dialect.vector_unit import ASSUME

_BOTH = """
    I256.v16.acc32.srs I256.v16.acc64.srs I256.v32.acc32.srs I256.v8.acc64.srs
    I512.v16.acc64.srs I512.v32.acc32.srs acc32.v16.I256.ups acc32.v32.I256.ups
    acc32.v32.I512.ups acc64.v16.I256.ups acc64.v16.I512.ups acc64.v8.I256.ups
    v16accfloat.to.v16bf16 v16bf16.to.v16accfloat vmax.lt16 vmax.lt32 vmax.lt8 vmax.ltbf16
    vmin.ge16 vmin.ge32 vmin.ge8 vmin.gebf16 vsel16 vsel32 vshift.I512.I512 vshift.bf512.bf512
    vshuffle
"""
_ONLY = {
    AIE2: """
    ACC512.accfloat.neg.conf I512.I512.ACC1024.acc32.mac.conf I512.I512.ACC1024.acc64.mac.conf
    I512.I512.acc32.mul.conf I512.I512.acc64.mul.conf add.accfloat bf.mac16.conf bf.msc16.conf
    bf.mul16.conf concat.I1024.I256 concat.I1024.I512 concat.I512.I256 concat.bf512.bf256
    ext.I256.I1024 ext.I256.I512 ext.I512.I1024 ext.bf256.bf512 extract.I128.I512 set.I512.I128
    set.I512.I256 set.bf512.bf256 sub.accfloat upd.bf512.bf256 v16bfloat16 v16int32
    vbroadcast.zero.acc1024 vbroadcast16.I512 vbroadcast16.bf512 vbroadcast32.I512
    vbroadcast8.I512 vextract.elem16.I512 vextract.elem32.I512 vextract.elem8.I512
""",
    AIE2P: """
    ACC2048.accfloat.add.conf ACC2048.accfloat.neg.conf ACC2048.accfloat.sub.conf
    BFP576.BFP576.ACC2048.mac.conf I1024.I1024.ACC2048.bf.mac.conf
    I1024.I1024.ACC2048.bf.mul.conf I1024.I1024.ACC2048.mac.conf I512.I512.ACC1024.bf.mac.conf
    I512.I512.ACC1024.bf.mul.conf I512.I512.ACC2048.bf.mac.conf I512.I512.ACC2048.mac.conf
    I512.I512.ACC512.bf.mac.conf I512.I512.ACC512.bf.mul.conf I512.v32.acc64.srs
    I512.v64.acc32.srs acc32.v64.I512.ups acc64.v32.I512.ups exp2 inv invsqrt tanh
    unpack.I1024.I8.I4 unpack.I512.I8.I4 v32accfloat.to.v32bf16 v32bf16.to.v32accfloat
    v64accfloat.to.v64bfp16ebs8
""",
}

INTRINSICS = {
    architecture: frozenset(f"llvm.{architecture}.{name}" for name in (_BOTH + own).split())
    | {ASSUME}
    for architecture, own in _ONLY.items()
}
