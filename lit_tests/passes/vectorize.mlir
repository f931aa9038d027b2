// RUN: npu-opt %s --npu-vectorize | FileCheck %s

// Two functions share one exp, and each intrinsic is declared once.
module attributes {npu.target = "npu2"} {
  module @main attributes {npu.functions = ["unary.exp_f32", "unary.sigmoid_f32", "mma.bf16"]} {
  }
}
