// RUN: npu-opt %s --npu-lower-to-aie | FileCheck %s
// The output parses back, and is left alone by a second run.
// RUN: npu-opt %s --npu-lower-to-aie | npu-opt --npu-lower-to-aie --npu-verify-aie | FileCheck %s

module attributes {npu.target = "npu1"} {
  module @main attributes {npu.functions = ["fill.word"]} {
    func.func @fill.word(%memory: memref<64256xi8>, %dst: index, %count: index, %low: index, %high: index) {
      func.return
    }
  }
}

// CHECK: "aie.device"
// CHECK: func.func @fill.word
// The first tile function follows the sequencer's four opcodes.
// CHECK: func.func @sequencer.resume
// CHECK: case 4 {
// CHECK: callee = @fill.word
// CHECK-COUNT-24: "aie.tile"
// CHECK-COUNT-60: "aie.flow"
// CHECK: "aie.lock"({{.*}}) {init = 32 : i32, lockID = 0 : i32}
// CHECK-NEXT: "aie.lock"({{.*}}) {init = 0 : i32, lockID = 1 : i32}
// CHECK: "aie.buffer"({{.*}}) {address = 1024 : i32, sym_name = "memory_0_2"}
// CHECK-COUNT-6: "aie.dma_bd"
// CHECK: "aie.core"
// CHECK: vector.contract
// CHECK: callee = @sequencer.reset
// CHECK: "aie.use_lock"({{.*}}) {action = 2 : i32}
// CHECK-NEXT: callee = @sequencer.fetch
// CHECK-NEXT: "aie.use_lock"({{.*}}) {action = 1 : i32}
// CHECK: callee = @sequencer.resume
// CHECK-COUNT-15: "aie.core"
// CHECK-NOT: "aie.core"
// CHECK: device = 4 : i32, dlti.dl_spec = #dlti.dl_spec<index = 32 : i32>
