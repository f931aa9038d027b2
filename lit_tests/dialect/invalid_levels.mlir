// RUN: npu-opt %s --split-input-file --verify-diagnostics

"npu.routine"() ({
  // expected-error @below {{has the unknown attribute argumnet; it takes indexing, argument, functions, side}}
  %0 = "npu.tile_load"() {argumnet = 1, indexing = affine_map<(d0) -> (d0)>} : () -> !npu.tile<f32, "mn">
  %1 = "npu.tile_store"(%0) {indexing = affine_map<(d0) -> (d0)>} : (!npu.tile<f32, "mn">) -> !npu.tile<f32, "mn">
}) {sym_name = "r", loops = [{kind = "parallel"}]} : () -> ()

// -----

// expected-error @below {{has a wrong loops: it has the unknown attribute sise; did you mean size?}}
"npu.routine"() ({
  %0 = "npu.tile_constant"() : () -> !npu.tile<f32, "mn">
  %1 = "npu.tile_store"(%0) {indexing = affine_map<(d0) -> (d0)>} : (!npu.tile<f32, "mn">) -> !npu.tile<f32, "mn">
}) {sym_name = "r", loops = [{kind = "parallel", sise = 4}]} : () -> ()

// -----

"npu.routine"() ({
  %0 = "npu.tile_constant"() : () -> !npu.tile<f32, "mn">
  // expected-error @below {{must give each axis a loop of its own}}
  %1 = "npu.tile_store"(%0) {indexing = affine_map<(d0, d1) -> (d0 + d1)>} : (!npu.tile<f32, "mn">) -> !npu.tile<f32, "mn">
}) {sym_name = "r", loops = [{kind = "parallel"}, {kind = "parallel"}]} : () -> ()

// -----

// expected-error @below {{needs a sequential loop}}
"npu.routine"() ({
  %0 = "npu.tile_constant"() : () -> !npu.tile<f32, "mk">
  %1 = "npu.tile_reduce"(%0) {fn = "add"} : (!npu.tile<f32, "mk">) -> !npu.tile<f32, "mk">
  %2 = "npu.tile_store"(%1) {indexing = affine_map<(d0) -> (d0)>} : (!npu.tile<f32, "mk">) -> !npu.tile<f32, "mk">
}) {sym_name = "r", loops = [{kind = "parallel"}]} : () -> ()

// -----

func.func @f(%n: index) {
  // expected-error @below {{may give its trip only to npu.moving}}
  "npu.forall"(%n) ({
  ^bb0(%trip: index):
    %0 = arith.addi %trip, %trip : index
    "npu.yield"() : () -> ()
  }) : (index) -> ()
  return
}

// -----

// expected-error @below {{needs one of [4, 8, 16] as row_depth}}
"npu.schedule_hint"() {schedule = #npu.schedule<{tiles = {m = 1}, across = "m", down = "m", row_depth = 3}>} : () -> ()

// -----

"npu.plan"() ({
^bb0(%x: !npu.memory<"ddr">):
  // expected-error @below {{needs a stride for each loop}}
  "npu.part"(%x) ({
  ^bb0(%a: !npu.memory<"ddr">, %dump: !npu.memory<"ddr">):
  }) {routine = "r", extents = array<i64: 4>, operands = [{dtype = "f32", strides = array<i64>}]} : (!npu.memory<"ddr">) -> ()
}) {configuration = "c"} : () -> ()

// -----

"npu.plan"() ({
^bb0(%x: !npu.memory<"ddr">):
  "npu.part"(%x) ({
  ^bb0(%a: !npu.memory<"ddr">, %dump: !npu.memory<"ddr">):
    "npu.core_code"() ({
      "npu.core_segment"() ({
        // expected-error @below {{needs the arguments dst, count, low, high}}
        "npu.core_call"() {function = "fill.word", arguments = {dst = [0, 0], count = 1}} : () -> ()
      }) : () -> ()
    }) : () -> ()
  }) {routine = "r", extents = array<i64>, operands = [{dtype = "f32", strides = array<i64>}]} : (!npu.memory<"ddr">) -> ()
}) {configuration = "c"} : () -> ()

// -----

"npu.plan"() ({
^bb0(%x: !npu.memory<"ddr">):
  "npu.part"(%x) ({
  ^bb0(%a: !npu.memory<"ddr">, %dump: !npu.memory<"ddr">):
    "npu.wave"() ({
      "npu.dma_columns"() ({
        // expected-error @below {{has a descriptor, at place 0, that is in the wrong memory for a memtile}}
        "npu.dma_task"() ({
          "npu.dma_descriptor"(%a) {id = 0, length = 1} : (!npu.memory<"ddr">) -> ()
        }) {tile = "memtile", direction = "mm2s", channel = 0, runs = 1} : () -> ()
      }) {columns = array<i64: 0>} : () -> ()
    }) {valid = array<i64: 1>, loop = 0, rounds = 1, slices = [{segment = 0, first = 0, count = 1}]} : () -> ()
  }) {routine = "r", extents = array<i64>, operands = [{dtype = "f32", strides = array<i64>}]} : (!npu.memory<"ddr">) -> ()
}) {configuration = "c"} : () -> ()
