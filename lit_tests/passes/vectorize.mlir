// RUN: npu-opt %s --npu-vectorize --split-input-file --verify-diagnostics | FileCheck %s

// Two functions share one exp.
module attributes {npu.target = "npu2"} {
  module @shared attributes {npu.functions = ["unary.exp_f32", "unary.sigmoid_f32"]} {
  }
}

// CHECK-LABEL: module @shared
// CHECK: func.func private @shared.exp(
// CHECK: func.func private @unary.exp_f32(
// CHECK: call @shared.exp(
// CHECK-NOT: func.func private @shared.exp(
// CHECK: func.func private @shared.sigmoid(
// CHECK: call @shared.exp(
// CHECK: func.func private @unary.sigmoid_f32(

// -----

// A piece of the accumulator stays in registers, in the shape of the target's product.
module attributes {npu.target = "npu2"} {
  module @wide attributes {npu.functions = ["mma.bf16"]} {
  }
}

// CHECK-LABEL: module @wide
// CHECK: iter_args({{.*}}) -> (vector<32xf32>, vector<32xf32>, vector<32xf32>, vector<32xf32>)
// CHECK-COUNT-4: vector.contract {{.*}} : vector<8x8xbf16>, vector<8x4xbf16> into vector<8x4xf32>
// CHECK-NOT: vector.contract
// CHECK: scf.yield

// -----

module attributes {npu.target = "npu1"} {
  module @narrow attributes {npu.functions = ["mma.bf16", "arrange.bt_bf16"]} {
  }
}

// CHECK-LABEL: module @narrow
// CHECK-COUNT-8: vector.contract {{.*}} : vector<4x8xbf16>, vector<8x4xbf16> into vector<4x4xf32>
// CHECK: func.func private @arrange.bt_bf16(
// CHECK-COUNT-2: call @llvm.aie2.vshuffle({{.*}}, %c29_i32)

// -----

module attributes {npu.target = "npu1"} {
  // expected-error @+1 {{npu1 has no tile function 'mma.bfp16'}}
  module @missing attributes {npu.functions = ["mma.bfp16"]} {
  }
}
