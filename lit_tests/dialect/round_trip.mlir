// RUN: npu-opt %s | npu-opt --cse | FileCheck %s

// Variadic operands and results mix types, and print without segment sizes. Equal pure ops are
// shared, but reads on either side of a write are not.
// CHECK-LABEL: func.func @mixed
// CHECK:      %[[BEFORE:.*]] = "npu.read"
// CHECK-NEXT: %[[HALF:.*]] = "npu.full"
// CHECK-NEXT: "npu.elementwise"(%[[BEFORE]], %[[HALF]], %arg1) {fn = "mul"} :
// CHECK-NEXT: "npu.assemble"
// CHECK-NEXT: "npu.read"
// CHECK-NEXT: "npu.loop"
// CHECK:      "npu.yield"({{.*}}) : (index, tensor<?xbf16>, tensor<?xf32>) -> ()
// CHECK-NEXT: }) : (
func.func @mixed(%b: !npu.buffer<tensor<?xbf16>>, %n: index) {
  %0 = "npu.read"(%b, %n) : (!npu.buffer<tensor<?xbf16>>, index) -> tensor<?xbf16>
  %1 = "npu.full"(%n) {value = 0.5 : f32} : (index) -> tensor<?xf32>
  %2 = "npu.full"(%n) {value = 0.5 : f32} : (index) -> tensor<?xf32>
  %3 = "npu.elementwise"(%0, %2, %n) {fn = "mul"} : (tensor<?xbf16>, tensor<?xf32>, index) -> tensor<?xbf16>
  "npu.assemble"(%3, %b, %n) {steps = array<i64: 1>} : (tensor<?xbf16>, !npu.buffer<tensor<?xbf16>>, index) -> ()
  %4 = "npu.read"(%b, %n) : (!npu.buffer<tensor<?xbf16>>, index) -> tensor<?xbf16>
  %5:3 = "npu.loop"(%n, %n, %n, %n, %4, %1) ({
  ^bb0(%i: index, %count: index, %x: tensor<?xbf16>, %y: tensor<?xf32>):
    "npu.yield"(%count, %x, %y) : (index, tensor<?xbf16>, tensor<?xf32>) -> ()
  }) : (index, index, index, index, tensor<?xbf16>, tensor<?xf32>) -> (index, tensor<?xbf16>, tensor<?xf32>)
  return
}
