// RUN: npu-opt %s --npu-verify-aie --split-input-file --verify-diagnostics

// expected-error {{buffer late of core (0, 2) at 1056 is not aligned to 64 bytes}}
"aie.device"() ({
  %tile = "aie.tile"() {col = 0 : i32, row = 2 : i32} : () -> index
  %late = "aie.buffer"(%tile) {address = 1056 : i32, sym_name = "late"} : (index) -> memref<16xi32>
  "aie.end"() : () -> ()
}) {device = 8 : i32} : () -> ()

// -----

// The same address serves on npu1.
module attributes {npu.target = "npu1"} {
  "aie.device"() ({
    %tile = "aie.tile"() {col = 0 : i32, row = 2 : i32} : () -> index
    %late = "aie.buffer"(%tile) {address = 1056 : i32, sym_name = "late"} : (index) -> memref<16xi32>
    "aie.end"() : () -> ()
  }) {device = 4 : i32} : () -> ()
}

// -----

// expected-error {{in @square, arith.mulf on f32 lowers only when both factors are widened bf16}}
"aie.device"() ({
  func.func @square(%x: vector<16xf32>) -> vector<16xf32> {
    %y = arith.mulf %x, %x : vector<16xf32>
    func.return %y : vector<16xf32>
  }
  "aie.end"() : () -> ()
}) {device = 8 : i32} : () -> ()

// -----

// expected-error {{the design is malformed}}
"aie.device"() ({
  %tile = "aie.tile"() {col = 0 : i32} : () -> index
  "aie.end"() : () -> ()
}) {device = 8 : i32} : () -> ()
