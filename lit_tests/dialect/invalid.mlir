// RUN: npu-opt --split-input-file --verify-diagnostics %s

func.func @f(%b: !npu.buffer<tensor<4x8xf32>>) {
  // expected-error @below {{axis 2, which is out of range for rank 2}}
  %0 = "npu.dim"(%b) {axis = 2} : (!npu.buffer<tensor<4x8xf32>>) -> index
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>, %i: index) {
  // expected-error @below {{needs an integer tensor}}
  %0 = "npu.element"(%x, %i, %i) : (tensor<4x8xf32>, index, index) -> index
  return
}

// -----

func.func @f(%c: i1) {
  // expected-error @below {{needs a value for each}}
  "npu.require"(%c) {message = "{} rows"} : (i1) -> ()
  return
}

// -----

func.func @f() {
  // expected-error @below {{then 1 dynamic sizes}}
  %0 = "npu.alloc"() : () -> !npu.buffer<tensor<?xf32>>
  return
}

// -----

func.func @f() {
  // expected-error @below {{whose elements the language lacks}}
  %0 = "npu.alloc"() : () -> !npu.buffer<tensor<4xf64>>
  return
}

// -----

func.func @f(%b: !npu.buffer<tensor<4x8xf32>>) {
  // expected-error @below {{must give the buffer's tensor type}}
  %0 = "npu.read"(%b) : (!npu.buffer<tensor<4x8xf32>>) -> tensor<4x8xf16>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>, %b: !npu.buffer<tensor<4x8xf32>>, %i: index) {
  // expected-error @below {{needs an offset and a step for each axis}}
  "npu.assemble"(%x, %b, %i) {steps = array<i64: 1, 1>} : (tensor<4x8xf32>, !npu.buffer<tensor<4x8xf32>>, index) -> ()
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>, %i: index) {
  // expected-error @below {{needs positive steps}}
  %0 = "npu.view"(%x, %i, %i) {steps = array<i64: 1, 0>} : (tensor<4x8xf32>, index, index) -> tensor<4x8xf32>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>) {
  // expected-error @below {{must keep the number of elements}}
  %0 = "npu.reshape"(%x) : (tensor<4x8xf32>) -> tensor<31xf32>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>) {
  // expected-error @below {{needs a permutation}}
  %0 = "npu.transpose"(%x) {permutation = array<i64: 1, 1>} : (tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>) {
  // expected-error @below {{can only expand axes of size 1}}
  %0 = "npu.broadcast"(%x) : (tensor<4x8xf32>) -> tensor<8x8xf32>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>) {
  // expected-error @below {{must give the shape [12, 8]}}
  %0 = "npu.repeat"(%x) {axis = 0, count = 3} : (tensor<4x8xf32>) -> tensor<8x8xf32>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>, %y: tensor<4x2xf32>) {
  // expected-error @below {{needs equal sizes off its axis}}
  %0 = "npu.concatenate"(%x, %y) {axis = 0} : (tensor<4x8xf32>, tensor<4x2xf32>) -> tensor<8x8xf32>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>) {
  // expected-error @below {{needs 1-D i32 indices}}
  %0 = "npu.take"(%x, %x) {axis = 0} : (tensor<4x8xf32>, tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @f() {
  // expected-error @below {{needs a value of its element type}}
  %0 = "npu.full"() {value = 1 : i32} : () -> tensor<4x8xf32>
  return
}

// -----

func.func @f(%i: index) {
  // expected-error @below {{must give i32 or f32}}
  %0 = "npu.splat"(%i) : (index) -> tensor<4x8xbf16>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>) {
  // expected-error @below {{has the unknown function "cbrt"}}
  %0 = "npu.elementwise"(%x) {fn = "cbrt"} : (tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>) {
  // expected-error @below {{needs 2 operands}}
  %0 = "npu.elementwise"(%x) {fn = "add"} : (tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>, %y: tensor<1x8xf32>) {
  // expected-error @below {{needs operands of its result's shape}}
  %0 = "npu.elementwise"(%x, %y) {fn = "add"} : (tensor<4x8xf32>, tensor<1x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>, %y: tensor<4x8xi8>) {
  // expected-error @below {{all float or all int}}
  %0 = "npu.elementwise"(%x, %y) {fn = "add"} : (tensor<4x8xf32>, tensor<4x8xi8>) -> tensor<4x8xf32>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>) {
  // expected-error @below {{must give a bool type}}
  %0 = "npu.elementwise"(%x, %x) {fn = "lt"} : (tensor<4x8xf32>, tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>) {
  // expected-error @below {{agree on the contracted size}}
  %0 = "npu.matmul"(%x, %x) : (tensor<4x8xf32>, tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>) {
  // expected-error @below {{must give the shape [4, 1]}}
  %0 = "npu.reduce"(%x) {kind = "sum", axis = 1} : (tensor<4x8xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>) {
  // expected-error @below {{needs float tensors}}
  %0 = "npu.softmax"(%x) {axis = 1} : (tensor<4x8xf32>) -> tensor<4x8xi32>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>) {
  // expected-error @below {{needs a k from 1 to the axis's size}}
  %0:2 = "npu.topk"(%x) {k = 9, axis = 1} : (tensor<4x8xf32>) -> (tensor<4x9xf32>, tensor<4x9xi32>)
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>, %i: index) {
  // expected-error @below {{must keep the types of its carried values}}
  %0 = "npu.loop"(%i, %i, %i, %x) ({
  ^bb0(%j: index, %y: tensor<4x8xf32>):
    "npu.yield"(%j) : (index) -> ()
  }) : (index, index, index, tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @f() {
  // expected-error @below {{needs positive sizes}}
  "npu.tile_hint"() {vector = array<i64: 0>, matrix = array<i64>} : () -> ()
  return
}

// -----

func.func @f(%x: tensor<4x32xf32>) {
  // expected-error @below {{cannot give a block format}}
  %0 = "npu.cast"(%x) : (tensor<4x32xf32>) -> tensor<4x32x!npu.block<"q4_0">>
  return
}
