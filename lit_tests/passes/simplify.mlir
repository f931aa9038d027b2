// RUN: npu-opt %s --npu-simplify | FileCheck %s

!t = tensor<4x6xf32>
!b = !npu.buffer<tensor<4x6xf32>>

// CHECK-LABEL: @dead_and_repeated
// CHECK-NEXT: %[[X:.*]] = "npu.read"
// CHECK-NEXT: %[[E:.*]] = "npu.elementwise"(%[[X]]) {fn = "exp"}
// CHECK-NEXT: return %[[E]], %[[E]]
func.func @dead_and_repeated(%b: !b) -> (!t, !t) {
  %x = "npu.read"(%b) : (!b) -> !t
  %y = "npu.read"(%b) : (!b) -> !t
  %dead = "npu.elementwise"(%x) {fn = "log"} : (!t) -> !t
  %unread = "npu.alloc"() : () -> !b
  %c0 = arith.constant 0 : index
  "npu.assemble"(%dead, %unread, %c0, %c0) {steps = array<i64: 1, 1>} : (!t, !b, index, index) -> ()
  %0 = "npu.elementwise"(%x) {fn = "exp"} : (!t) -> !t
  %1 = "npu.elementwise"(%y) {fn = "exp"} : (!t) -> !t
  return %0, %1 : !t, !t
}

// A read is not shared across a write, into a loop that writes, or past one.
// CHECK-LABEL: @reads_and_writes
// CHECK: "npu.read"
// CHECK: "npu.assemble"
// CHECK: "npu.read"
// CHECK: "npu.loop"
// CHECK: "npu.read"
// CHECK: "npu.yield"
// CHECK: "npu.read"
func.func @reads_and_writes(%b: !b, %v: !t, %n: index) -> (!t, !t, !t) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %0 = "npu.read"(%b) : (!b) -> !t
  "npu.assemble"(%v, %b, %c0, %c0) {steps = array<i64: 1, 1>} : (!t, !b, index, index) -> ()
  %1 = "npu.read"(%b) : (!b) -> !t
  "npu.loop"(%c0, %n, %c1) ({
  ^bb0(%i: index):
    %x = "npu.read"(%b) : (!b) -> !t
    %y = "npu.elementwise"(%x) {fn = "exp"} : (!t) -> !t
    "npu.assemble"(%y, %b, %c0, %c0) {steps = array<i64: 1, 1>} : (!t, !b, index, index) -> ()
    "npu.yield"() : () -> ()
  }) : (index, index, index) -> ()
  %2 = "npu.read"(%b) : (!b) -> !t
  return %0, %1, %2 : !t, !t, !t
}

// CHECK-LABEL: @layouts_that_cancel
// CHECK-NEXT: return %arg0
func.func @layouts_that_cancel(%x: !t) -> !t {
  %c0 = arith.constant 0 : index
  %0 = "npu.transpose"(%x) {permutation = array<i64: 1, 0>} : (!t) -> tensor<6x4xf32>
  %1 = "npu.transpose"(%0) {permutation = array<i64: 1, 0>} : (tensor<6x4xf32>) -> !t
  %2 = "npu.reshape"(%1) : (!t) -> tensor<24xf32>
  %3 = "npu.reshape"(%2) : (tensor<24xf32>) -> !t
  %4 = "npu.view"(%3, %c0, %c0) {steps = array<i64: 1, 1>} : (!t, index, index) -> !t
  %5 = "npu.broadcast"(%4) : (!t) -> !t
  return %5 : !t
}

// CHECK-LABEL: @generated
// CHECK-NEXT: "npu.full"() {value = 2.000000e+00 : f32} : () -> tensor<4x6xf32>
// CHECK-NEXT: "npu.iota"() {axis = 1 : i64} : () -> tensor<1x6x1xi32>
// CHECK-NEXT: return
func.func @generated() -> (!t, tensor<1x6x1xi32>) {
  %0 = "npu.full"() {value = 2.0 : f32} : () -> tensor<1x1xf32>
  %1 = "npu.broadcast"(%0) : (tensor<1x1xf32>) -> !t
  %2 = "npu.iota"() {axis = 0} : () -> tensor<6xi32>
  %3 = "npu.reshape"(%2) : (tensor<6xi32>) -> tensor<1x6x1xi32>
  return %1, %3 : !t, tensor<1x6x1xi32>
}

// CHECK-LABEL: @view_rises
// CHECK: %[[ROWS:.*]] = "npu.view"(%arg0, %{{.*}}, %arg1) {{.*}} -> tensor<4x2xf32>
// CHECK-NEXT: %[[EXP:.*]] = "npu.elementwise"(%[[ROWS]])
// CHECK-NEXT: "npu.transpose"(%[[EXP]]) {{.*}} -> tensor<2x4xf32>
func.func @view_rises(%x: !t, %i: index) -> tensor<2x4xf32> {
  %c0 = arith.constant 0 : index
  %0 = "npu.elementwise"(%x) {fn = "exp"} : (!t) -> !t
  %1 = "npu.transpose"(%0) {permutation = array<i64: 1, 0>} : (!t) -> tensor<6x4xf32>
  %2 = "npu.view"(%1, %i, %c0) {steps = array<i64: 1, 1>} : (tensor<6x4xf32>, index, index) -> tensor<2x4xf32>
  return %2 : tensor<2x4xf32>
}

// CHECK-LABEL: @view_of_a_shared_value_stays
// CHECK: %[[WHOLE:.*]] = "npu.elementwise"(%arg0)
// CHECK-NEXT: "npu.view"(%[[WHOLE]],
func.func @view_of_a_shared_value_stays(%x: !t, %i: index) -> (!t, tensor<2x2xf32>) {
  %0 = "npu.elementwise"(%x) {fn = "exp"} : (!t) -> !t
  %1 = "npu.view"(%0, %i, %i) {steps = array<i64: 1, 1>} : (!t, index, index) -> tensor<2x2xf32>
  return %0, %1 : !t, tensor<2x2xf32>
}

// CHECK-LABEL: @new_axis_rises
// CHECK-NEXT: %[[WIDER:.*]] = "npu.reshape"(%arg0)
// CHECK-NEXT: "npu.elementwise"(%[[WIDER]]) {{.*}} -> tensor<4x1x6xf32>
func.func @new_axis_rises(%x: !t) -> tensor<4x1x6xf32> {
  %0 = "npu.elementwise"(%x) {fn = "exp"} : (!t) -> !t
  %1 = "npu.reshape"(%0) : (!t) -> tensor<4x1x6xf32>
  return %1 : tensor<4x1x6xf32>
}

// A computed value may be kept wider than its type, so a cast to that type has work to do.
// CHECK-LABEL: @casts
// CHECK: fn = "exp"
// CHECK-NEXT: %[[ROUNDED:.*]] = "npu.cast"
// CHECK-NEXT: return %[[ROUNDED]]
func.func @casts(%x: tensor<4xbf16>) -> tensor<4xbf16> {
  %0 = "npu.elementwise"(%x) {fn = "exp"} : (tensor<4xbf16>) -> tensor<4xbf16>
  %1 = "npu.cast"(%0) : (tensor<4xbf16>) -> tensor<4xbf16>
  %2 = "npu.cast"(%1) : (tensor<4xbf16>) -> tensor<4xbf16>
  return %2 : tensor<4xbf16>
}
